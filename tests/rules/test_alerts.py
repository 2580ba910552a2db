"""When alerts fire and resolve."""

import operator
import random

import pytest

from metric_broker.broker.settings import SettingsService
from metric_broker.model import limits
from metric_broker.model.times import DAY, HOUR, MINUTE, SECOND, format_time
from metric_broker.rules import journal_feed
from metric_broker.rules.definitions import RULES
from metric_broker.store.journal.journal import JournalPosition


@pytest.fixture
def boiler(plant):
    return plant.allocate("boiler_temp", [{"site": "A"}])[0]


def report_values(plant, address, value, duration):
    for _ in range(duration // (30 * SECOND)):
        plant.publish(address, [value])
        plant.advance(30 * SECOND)


def count_journal_points_after_sweep(plant):
    plant.run(plant.broker.deletion.sweep("plant"))
    journal = plant.domain_store.journal
    batches = journal.read_batches(JournalPosition(0, 0), journal.end)
    return sum(len(entry.decode_points()) for entries in batches for entry in entries)


def test_spike_within_one_message_fires_and_resolves(plant, boiler, webhook):
    summary = "{{ $labels.site }} is at {{$value}}"
    plant.put_rule("hot", expr='boiler_temp{site="A"} > 80', notify=["ops"], summary=summary, labels={"team": "x"})
    plant.publish(boiler, [21, 95, 22])
    plant.advance(MINUTE)
    assert plant.list_transitions() == [("firing", "95"), ("resolved", "22")]
    assert (webhook.list_statuses(), plant.list_alerts()) == (["firing", "resolved"], [])
    (alert,) = webhook.notifications[0]["alerts"]
    assert alert["labels"] == {"alertname": "hot", "site": "A", "team": "x"}
    assert alert["annotations"] == {"summary": "A is at 95", "value": "95"}


def test_backfill_and_points_from_before_the_rule_fire_nothing(plant, boiler):
    plant.publish(boiler, [95, 20])
    plant.put_rule("hot", expr="boiler_temp > 80")
    plant.publish(boiler, [95, 96, 97], [plant.now - 365 * DAY, plant.now - 5 * MINUTE, plant.now + 365 * DAY])
    plant.advance(2 * MINUTE)
    assert plant.list_transitions() == []


def test_series_that_is_hot_already_fires_and_resolves_when_it_goes_stale(plant, boiler):
    plant.publish(boiler, [95])
    plant.put_rule("hot", expr="80 < boiler_temp")
    plant.advance(SECOND)
    plant.publish(boiler, [20], [plant.now - MINUTE])
    plant.advance(4 * MINUTE)
    assert plant.list_transitions() == [("firing", "95")]
    plant.advance(MINUTE + 10 * SECOND)
    assert plant.list_transitions() == [("firing", "95"), ("resolved", "95")]


def test_spike_that_was_committed_just_before_a_crash_fires_once(plant, boiler, webhook):
    plant.put_rule("hot", expr="boiler_temp > 80", notify=["ops"])
    plant.advance(SECOND)
    plant.publish(boiler, [95, 22])
    for _ in range(2):
        plant.restart(HOUR)
        plant.advance(SECOND)
        assert webhook.list_statuses() == ["firing", "resolved"]


@pytest.mark.parametrize("has_run", [True, False])
def test_journal_keeps_unchecked_points_beyond_the_replay_window(plant, boiler, has_run):
    plant.put_rule("hot", expr="boiler_temp > 80")
    if has_run:
        plant.advance(SECOND)
    plant.publish(boiler, [95, 22])
    plant.restart(2 * DAY)
    plant.run(plant.broker.deletion.sweep("plant"))
    plant.advance(SECOND)
    assert plant.list_transitions() == [("firing", "95"), ("resolved", "22")]
    assert count_journal_points_after_sweep(plant) == 0


def test_rule_that_no_longer_checks_each_point_keeps_no_journal_record(plant, boiler):
    plant.put_rule("hot", expr="boiler_temp > 80")
    plant.advance(SECOND)
    plant.put_rule("hot", for_="5m")
    plant.publish(boiler, [95, 22])
    plant.advance(2 * DAY, 2 * DAY)
    assert count_journal_points_after_sweep(plant) == 0


def test_new_series_are_checked_from_their_first_point(plant, boiler):
    plant.put_rule("labelled", expr="boiler_temp > 80")
    plant.put_rule("bare", expr='metric{group="0200"} > 80')
    plant.publish(boiler, [20])
    plant.advance(SECOND)
    for address in (plant.allocate("boiler_temp", [{"site": "B"}])[0], 0x02004F00):
        plant.publish(address, [95, 22])
        plant.advance(SECOND)
    assert plant.list_transitions() == [("firing", "95"), ("resolved", "22")] * 2


def test_transitions_of_many_rules_match_a_plain_model(plant, monkeypatch):
    monkeypatch.setattr(journal_feed, "_MAX_QUEUED_RECORDS", 1)
    rng, addresses = random.Random(4), plant.allocate("level", [{"tank": str(tank)} for tank in range(4)])
    names = {">": "gt", ">=": "ge", "<": "lt", "<=": "le", "==": "eq", "!=": "ne"}
    rules = [(symbol, limit, rng.sample(range(4), 2)) for symbol in names for limit in (1, 3)]
    for index, (symbol, limit, tanks) in enumerate(rules):
        plant.put_rule(str(index), expr=f'level{{tank=~"{tanks[0]}|{tanks[1]}"}} {symbol} {limit}')
    expected = {}
    for _ in range(40):
        points = [(rng.randrange(4), rng.randrange(5)) for _ in range(rng.choice([1, 6]))]
        plant.now += SECOND
        plant.publish([addresses[tank] for tank, _ in points], [value for _, value in points])
        for tank, value in points:
            for index, (symbol, limit, tanks) in enumerate(rules):
                states = expected.setdefault((str(index), str(tank)), [])
                if tank in tanks and getattr(operator, names[symbol])(value, limit) != len(states) % 2:
                    states.append("resolved" if len(states) % 2 else "firing")
        rng.choice([plant.advance, plant.advance, plant.restart, lambda: None, lambda: None])()
    plant.advance()
    actual = {key: [] for key in expected}
    for entry in plant.create_viewer().scan_history(None, 0, plant.now, 10**9):
        actual[entry.rule, entry.transition.labels["tank"]].insert(0, entry.transition.state)
    assert actual == expected


def test_for_fires_nothing_after_four_of_five_minutes(plant, boiler, webhook):
    plant.put_rule("hot", expr="boiler_temp > 80", for_="5m", notify=["ops"])
    report_values(plant, boiler, 95, 4 * MINUTE)
    assert [alert.state for alert in plant.list_alerts()] == ["pending"]
    report_values(plant, boiler, 20, 3 * MINUTE)
    assert (plant.list_transitions(), webhook.notifications) == ([("pending", "95"), ("inactive", "95")], [])


def test_for_continues_across_a_crash_and_fires_once(plant, boiler, webhook):
    plant.put_rule("hot", expr="boiler_temp > 80", for_="5m", notify=["ops"])
    plant.publish(boiler, [95])
    plant.advance()
    report_values(plant, boiler, 95, 3 * MINUTE)
    plant.restart()
    report_values(plant, boiler, 95, 2 * MINUTE)
    assert webhook.list_statuses() == ["firing"]
    plant.restart()
    report_values(plant, boiler, 96, MINUTE)
    assert (webhook.list_statuses(), [alert.value for alert in plant.list_alerts()]) == (["firing"], ["96"])


@pytest.mark.parametrize("expr", ["boiler_temp > 80", "max by (site) (boiler_temp) > 80"])
def test_long_downtime_neither_resolves_an_alert_nor_delays_its_recovery(plant, boiler, webhook, expr):
    plant.put_rule("hot", expr=expr, notify=["ops"])
    report_values(plant, boiler, 95, MINUTE)
    plant.restart(HOUR)
    plant.advance(MINUTE)
    assert webhook.list_statuses() == ["firing"]
    plant.publish(boiler, [20], [plant.now - 10 * SECOND])
    plant.advance(10 * SECOND)
    assert webhook.list_statuses() == ["firing", "resolved"]


@pytest.mark.parametrize("expr", ["boiler_temp > 80", "abs(boiler_temp) > 80"])
def test_keep_firing_for_bridges_short_recoveries(plant, boiler, webhook, expr):
    plant.put_rule("hot", expr=expr, keep_firing_for="2m", notify=["ops"])
    for value in (95, 20, 95, 20):
        report_values(plant, boiler, value, 90 * SECOND)
    assert webhook.list_statuses() == ["firing"]
    report_values(plant, boiler, 20, MINUTE)
    assert webhook.list_statuses() == ["firing", "resolved"]


def test_silence_does_not_count_downtime_and_survives_it(plant, webhook):
    alive, dead = plant.allocate("boiler_temp", [{"site": "alive"}, {"site": "dead"}])
    plant.put_rule("silent", expr="boiler_temp", silent_for="10m", notify=["ops"])
    plant.publish([alive, dead], [1, 1])
    plant.advance(5 * MINUTE, MINUTE)
    plant.restart(HOUR)
    plant.advance(9 * MINUTE, MINUTE)
    assert plant.list_transitions() == []
    plant.publish(alive, [1])
    plant.advance(2 * MINUTE, MINUTE)
    assert [alert.labels["site"] for alert in plant.list_alerts()] == ["dead"]
    plant.restart(HOUR)
    plant.advance(MINUTE)
    assert webhook.list_statuses() == ["firing"]
    plant.publish(dead, [1])
    plant.advance(MINUTE)
    assert webhook.list_statuses() == ["firing", "resolved"]


def test_short_restarts_do_not_postpone_a_long_silence_for_ever(plant, boiler):
    plant.put_rule("silent", expr="boiler_temp", silent_for="1d", every="1h")
    plant.publish(boiler, [1])
    for _ in range(3):
        assert plant.list_alerts() == []
        plant.advance(9 * HOUR, HOUR)
        plant.restart(MINUTE)
    assert [alert.state for alert in plant.list_alerts()] == ["firing"]


def test_five_thousand_silent_sensors_make_one_bounded_notification(plant, webhook):
    addresses = plant.allocate("temp", [{"sensor": str(sensor), "site": "A"} for sensor in range(5000)])
    plant.publish(addresses, [1] * 5000, plant.now)
    plant.put_rule("silent", expr='{__name__=~".+"}', silent_for="10m", every="5m", notify=["ops"])
    plant.advance(15 * MINUTE, 5 * MINUTE)
    (notification,) = webhook.notifications
    assert (len(notification["alerts"]), notification["truncatedAlerts"]) == (limits.ALERTS_PER_NOTIFICATION, 4900)
    assert notification["commonLabels"] == {"alertname": "silent", "metric": "temp", "site": "A"}
    assert len(plant.list_alerts()) == 5000


def test_mute_holds_notifications_until_it_ends(plant, webhook):
    early, late, brief = plant.allocate("boiler_temp", [{"site": site} for site in ("early", "late", "brief")])
    plant.put_rule("hot", expr="boiler_temp > 80", notify=["ops"])
    plant.publish(early, [95])
    plant.advance(SECOND)
    plant.put_rule("hot", muted_until=format_time(plant.now + 2 * MINUTE))
    plant.publish([early, late, brief, brief], [20, 95, 95, 20])
    plant.advance(MINUTE)
    plant.restart()
    plant.advance(50 * SECOND)
    assert (len(webhook.notifications), len(plant.list_alerts())) == (1, 1)
    plant.advance(30 * SECOND)
    _, held = webhook.notifications
    assert [(entry["labels"]["site"], entry["status"]) for entry in held["alerts"]] == [
        ("late", "firing"),
        ("early", "resolved"),
    ]


def test_flapping_within_a_message_ends_in_its_final_state(plant, boiler, webhook):
    plant.put_rule("hot", expr="boiler_temp > 80", notify=["ops"])
    plant.publish(boiler, [95, 20] * 50)
    plant.advance(SECOND)
    plant.publish(boiler, [95, 20] * 50 + [95])
    plant.advance(SECOND)
    assert webhook.list_statuses() == ["firing", "resolved", "firing", "resolved", "firing"]
    assert len(plant.list_transitions()) == 201


def test_deleting_a_rule_resolves_its_alerts_on_every_channel(plant, boiler, webhook):
    plant.put_rule("hot", expr="boiler_temp > 80")
    plant.publish(boiler, [95])
    plant.advance(SECOND)
    plant.put_rule("hot", notify=["ops"])
    plant.advance(SECOND)
    plant.run(RULES.delete(plant.broker, plant.admin, "hot"))
    plant.restart()
    plant.advance(SECOND)
    assert (webhook.list_statuses(), plant.list_alerts()) == (["firing", "resolved"], [])


def test_rule_over_a_limit_shows_its_error_and_notifies_once(plant, boiler, webhook, monkeypatch):
    plant.publish(boiler, [1])
    plant.put_rule("costly", expr="max_over_time(boiler_temp[1h:1s]) > 80", notify=["ops"])
    with monkeypatch.context() as patch:
        patch.setattr(limits, "PROMQL_SAMPLES_HELD", 100)
        plant.advance(MINUTE)
        plant.restart()
        plant.advance(MINUTE)
    status = plant.create_viewer().get_rule("costly")
    assert (status.health, "hold 3,600 samples" in status.last_error) == ("error", True)
    assert [entry["commonLabels"] for entry in webhook.notifications] == [
        {"alertname": "RuleFailure", "rule": "costly"}
    ]
    plant.advance(10 * SECOND)
    assert (plant.create_viewer().get_rule("costly").health, webhook.list_statuses()) == ("ok", ["firing", "resolved"])


def test_rule_reads_only_what_its_key_can_and_stops_when_that_is_revoked(plant, boiler, webhook):
    (other,) = plant.allocate("boiler_temp", [{"site": "other"}], "0200")
    key = plant.create_key(["0100"])
    plant.put_rule("hot", key, expr="boiler_temp > 80", notify=["ops"])
    plant.publish([boiler, other], [95, 95])
    plant.advance(SECOND)
    assert [alert.labels["site"] for alert in plant.list_alerts(key)] == ["A"]
    plant.broker.credentials.revoke_key("plant", key.key_id)
    plant.publish(boiler, [20, 95])
    plant.advance(MINUTE)
    assert "revoked" in plant.create_viewer().get_rule("hot").last_error
    assert [entry["commonLabels"]["alertname"] for entry in webhook.notifications] == ["hot", "RuleFailure"]
    assert plant.list_transitions() == [("firing", "95")]


def test_findings_from_wider_claims_stay_hidden_when_a_rule_is_narrowed(plant, boiler):
    (secret,) = plant.allocate("boiler_temp", [{"site": "secret"}], "0200")
    key = plant.create_key(["0100"])
    plant.put_rule("hot", key, expr="boiler_temp > 80")
    plant.put_rule("hot", summary="Saved by an admin")
    plant.publish([boiler, secret], [91, 99])
    plant.advance(SECOND)
    assert (plant.create_viewer(key).list_rules(), len(plant.list_alerts())) == ([], 2)
    plant.put_rule("hot", key, expr="boiler_temp > 80")
    assert plant.list_alerts(key) == plant.list_transitions(key) == []
    plant.advance(SECOND)
    assert [alert.labels["site"] for alert in plant.list_alerts(key)] == ["A"]
    assert plant.list_transitions(key) == [("firing", "91")]


def test_rules_that_are_read_together_fire_on_their_own_series(plant):
    addresses = plant.allocate("temp", [{"site": site} for site in "ABC"])
    plant.publish(addresses, [20, 20, 20])
    for site in "ABCD":
        plant.put_rule(site, expr=f'temp{{site="{site}"}} > 80', for_="20s")
    plant.advance(10 * SECOND)
    plant.publish([addresses[1], *plant.allocate("temp", [{"site": "D"}])], [95, 96])
    plant.advance(30 * SECOND)
    assert [(alert.labels["alertname"], alert.state) for alert in plant.list_alerts()] == [
        ("B", "firing"),
        ("D", "firing"),
    ]


def test_series_that_a_change_of_labels_brings_into_a_rule_fires(plant, boiler):
    plant.put_rule("hot", expr='boiler_temp{site="B"} > 80')
    plant.publish(boiler, [95])
    plant.advance(10 * SECOND)
    SettingsService(plant.broker.store, plant.admin).update_tags({boiler: {"labels": {"site": "B"}}})
    plant.advance(10 * SECOND)
    assert [alert.labels["site"] for alert in plant.list_alerts()] == ["B"]
