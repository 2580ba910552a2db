import pytest

from metric_broker.rules import threshold_alerts
from tests.rules.harness import RuleHarness
from tests.support.receivers import WebhookReceiver


@pytest.fixture
def webhook():
    with WebhookReceiver() as receiver:
        yield receiver


@pytest.fixture
def plant(tmp_path, webhook, monkeypatch):
    """A broker with an injected clock, whose channel `ops` is `webhook`."""
    monkeypatch.setattr(threshold_alerts, "_PAUSE_PER_REBUILD_SECOND", 0)  # that pause follows the real clock
    with RuleHarness(tmp_path) as harness:
        harness.add_channel("ops", webhook.url)
        yield harness
