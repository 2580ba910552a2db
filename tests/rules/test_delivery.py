"""Notifications reach receivers in order, whatever those do meanwhile."""

import logging

import pytest

from metric_broker.model.times import HOUR, MINUTE, SECOND
from metric_broker.rules import channels
from tests.support.receivers import SECRET, MailReceiver, WebhookReceiver


def describe_channel(plant, name="ops"):
    infos = channels.describe_channels(plant.domain_store.database, plant.domain_store.domain)
    return next(info for info in infos if info.name == name)


def publish_spike(plant, notify, labels=None):
    plant.put_rule("hot", expr="boiler_temp > 80", notify=notify, summary="At {{ $labels.site }}")
    plant.publish(plant.allocate("boiler_temp", [labels or {}])[0], [95, 22])


@pytest.mark.parametrize(("fault", "cause"), [("hangs", "respond"), ("refuses", "status 503"), ("is away", "Connect")])
def test_failing_receiver_gets_firing_then_resolved_when_it_is_back(plant, webhook, monkeypatch, caplog, fault, cause):
    caplog.set_level(logging.DEBUG)
    start_fault, end_fault = {
        "hangs": (webhook.is_responding.clear, webhook.is_responding.set),
        "refuses": (lambda: setattr(webhook, "status", 503), lambda: setattr(webhook, "status", 200)),
        "is away": (webhook.stop, webhook.start),
    }[fault]
    start_fault()
    publish_spike(plant, ["ops"])
    with monkeypatch.context() as patch:
        patch.setattr(channels, "SEND_TIMEOUT_SECONDS", 0.05 if fault == "hangs" else 10)
        plant.advance(HOUR, 20 * MINUTE)
    info = describe_channel(plant)
    assert (info.health, info.pending, cause in info.last_error) == ("error", 2, True)
    plant.restart()
    end_fault()
    plant.advance(MINUTE)
    assert webhook.list_statuses() == ["firing", "resolved"]
    assert (describe_channel(plant).health, describe_channel(plant).pending) == ("ok", 0)
    assert "fails" in caplog.text
    assert SECRET not in caplog.text + info.last_error


def test_retries_back_off_and_end_after_a_day(plant, webhook):
    webhook.status = 500
    publish_spike(plant, ["ops"])
    plant.advance(20 * SECOND, SECOND)
    assert webhook.request_count == 5  # after 0, 1, 3, 7 and 15 seconds
    plant.advance(23 * HOUR, 23 * HOUR)
    assert describe_channel(plant).pending == 2
    plant.advance(2 * HOUR, 2 * HOUR)
    assert describe_channel(plant).pending == 0


def test_removing_a_channel_drops_its_queue_alone(plant, webhook):
    with WebhookReceiver() as other:
        plant.add_channel("other", other.url)
        webhook.status = other.status = 500
        publish_spike(plant, ["ops", "other"])
        plant.advance()
        channels.remove_channel(plant.broker.store.registry, "plant", "ops")
        webhook.status = other.status = 200
        plant.advance(MINUTE)
    assert (webhook.notifications, other.list_statuses()) == ([], ["firing", "resolved"])


def test_labels_stay_text_in_mail_and_webhook(plant, webhook):
    site = '<b>"A"</b>\r\nBcc: eve@plant.invalid {{ $value }} °C'
    with MailReceiver() as mailbox:
        plant.add_channel("mail", mailbox.url)
        publish_spike(plant, ["mail", "ops"], {"site": site})
        plant.advance()
    firing, resolved = mailbox.messages
    assert (firing["Subject"], resolved["Subject"], firing["Bcc"]) == ("[FIRING:1] hot", "[RESOLVED:1] hot", None)
    assert firing.get_content_type() == "text/plain"
    (line,) = firing.get_content().splitlines()
    assert line.endswith('At <b>"A"</b>  Bcc: eve@plant.invalid {{ $value }} °C')
    (alert,) = webhook.notifications[0]["alerts"]
    assert (alert["labels"]["site"], alert["annotations"]["summary"]) == (site, f"At {site}")
