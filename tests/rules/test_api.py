"""Rules on a real server: REST, the Prometheus API, the commands, crashes and a cluster."""

import time

import pytest

from metric_broker.model.times import HOUR, format_time
from tests.support.cli import run_cli
from tests.support.prometheus import API, PrometheusClient
from tests.support.receivers import SECRET, WebhookReceiver
from tests.support.server import Domain, Server, wait_until

HOT = {"kind": "alert", "expr": 'boiler_temp{site="A"} > 80', "notify": ["ops"]}
RECORD = {"kind": "record", "expr": "boiler_temp", "every": "1h", "metric": "copy", "groups": ["0F00"]}


def run_channel_command(domain, *arguments, exit_code=0):
    return run_cli(domain, "channel", *arguments, "--domain", domain.name, *domain.server.location, exit_code=exit_code)


def publish_temperatures(domain, *values, site="A"):
    """Publish one message."""
    address = PrometheusClient(domain).allocate_series({"__name__": "boiler_temp", "site": site})
    domain.publish(address, [format_time(time.time_ns() - len(values) + index) for index in range(len(values))], values)


def list_alerts(domain):
    return domain.call("GET", "/metric/alerts")["alerts"]


def test_alerts_come_in_pages(domain):
    for site in "ABC":
        publish_temperatures(domain, 95, site=site)
    for name in ("hot: a", "Hot/b"):
        domain.call("PUT", f"/metric/rules/{name}", {"expr": "boiler_temp > 80"})
    wait_until(lambda: len(list_alerts(domain)) == 6)
    first = domain.call("GET", "/metric/alerts", limit=4)
    second = domain.call("GET", "/metric/alerts", limit=4, page=first["next"])
    assert (len(first["alerts"]), second["next"], second["hidden_rule_count"]) == (4, None, 0)
    assert sorted(first["alerts"] + second["alerts"], key=str) == sorted(list_alerts(domain), key=str)


def test_one_line_gives_an_alert_that_every_interface_shows(domain, webhook):
    run_channel_command(domain, "add", "ops", webhook.url)
    run_cli(
        domain, "alert", "add", "hot", HOT["expr"], "--notify", "ops", "--summary", "At {{ $value }}", "--label", "a=b"
    )
    publish_temperatures(domain, 21, 95, 22, 96)
    wait_until(lambda: webhook.list_statuses() == ["firing", "resolved", "firing"])
    assert (webhook.notifications[0]["version"], webhook.notifications[0]["receiver"]) == ("4", "ops")
    labels, (alert,) = {"a": "b", "alertname": "hot", "site": "A"}, list_alerts(domain)
    assert alert.items() >= {"rule": "hot", "state": "firing", "value": 96, "summary": "At 96", "muted": False}.items()
    assert alert["labels"] == labels

    first_page = domain.call("GET", "/metric/alerts/history", limit=2)
    second_page = domain.call("GET", "/metric/alerts/history", page=first_page["next"], rule="hot")
    assert [entry["value"] for entry in first_page["transitions"] + second_page["transitions"]] == [96, 22, 95]
    assert (
        second_page["next"],
        domain.call("GET", "/metric/alerts/history", until=format_time(HOUR))["transitions"],
    ) == (None, [])

    # What Grafana's alerting page requests.
    (group,) = domain.call("GET", f"{API}/rules", group_limit=100, limit_alerts=16, type="alert")["data"]["groups"]
    (rule,) = group["rules"]
    assert (group["file"], group["interval"], rule["name"], rule["type"]) == (domain.name, 10, "hot", "alerting")
    assert (rule["state"], rule["health"], rule["query"]) == ("firing", "ok", HOT["expr"])
    assert [(entry["labels"], entry["value"]) for entry in rule["alerts"]] == [(labels, "96")]
    assert domain.call("GET", f"{API}/alerts")["data"]["alerts"] == rule["alerts"]
    assert domain.call("GET", f"{API}/rules", **{"rule_name[]": "other"})["data"]["groups"] == []

    assert run_cli(domain, "alert", "list").rows[0][:2] == ["hot", "firing"]
    assert [row[2] for row in run_cli(domain, "alert", "history", "hot", "--from", "-1h").rows] == [
        "firing",
        "resolved",
        "firing",
    ]
    run_cli(domain, "alert", "mute", "hot", "--for", "1h")
    assert list_alerts(domain)[0]["muted"]
    run_cli(domain, "alert", "remove", "hot")
    assert (list_alerts(domain), run_cli(domain, "rule", "list", "--json").json) == ([], {"rules": []})
    wait_until(lambda: len(webhook.notifications) == 4)


def test_channel_commands_and_responses_never_show_the_url(domain, webhook):
    outputs = [run_channel_command(domain, "add", "ops", webhook.url), run_channel_command(domain, "test", "ops")]
    assert webhook.notifications[0]["commonLabels"] == {"alertname": "ChannelTest"}
    webhook.status = 403
    outputs.append(run_channel_command(domain, "test", "ops", exit_code=1))
    outputs.append(run_channel_command(domain, "add", "bad", f"unknown://127.0.0.1/{SECRET}", exit_code=1))
    domain.call("PUT", "/metric/rules/hot", HOT)
    publish_temperatures(domain, 95)
    wait_until(lambda: domain.call("GET", "/metric/channels")["channels"][0]["health"] == "error")
    outputs += [
        run_channel_command(domain, "list"),
        domain.call("GET", "/metric/channels"),
        domain.call("GET", "/metric/audit"),
    ]
    assert "status 403" in outputs[-3].stdout
    assert HOT["expr"] in str(outputs[-1]) and "saved_at" not in str(outputs[-1])
    assert SECRET not in f"{outputs}{domain.server.log.read_text()}"
    assert "no longer notify it: hot" in run_channel_command(domain, "remove", "ops").stderr
    assert domain.call("GET", "/metric/channels") == {"channels": []}


def test_receiver_that_hangs_delays_no_ack_and_no_other_channel(domain, webhook):
    with WebhookReceiver() as hanging:
        hanging.is_responding.clear()
        run_channel_command(domain, "add", "a-hanging", hanging.url)
        run_channel_command(domain, "add", "ops", webhook.url)
        domain.call("PUT", "/metric/rules/hot", HOT | {"notify": ["a-hanging", "ops"]})
        publish_temperatures(domain, 95)
        wait_until(lambda: hanging.request_count)
        publish_temperatures(domain, 22)
        wait_until(lambda: webhook.list_statuses() == ["firing", "resolved"])
        assert hanging.notifications == []
        run_channel_command(domain, "remove", "a-hanging")


@pytest.fixture(scope="module")
def shared_domain(server):
    return server.create_domain("invalid-rules")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"expr": "boiler_temp >"}, "parse error"),
        ({}, "expr is required"),
        (HOT, 'unknown channel "ops"'),
        ({"expr": "1 + 1"}, "must be an instant vector"),
        ({"expr": 'x{a=~"("} > 1'}, "regular expression"),
        ({"expr": "x > 1", "silent_for": "10m"}, "plain selector"),
        ({"expr": "x", "for": "5 minutes"}, "for must be a duration"),
        ({"expr": "x", "every": "10ms"}, "at least 1s"),
        ({"expr": "x", "metric": "y"}, "metric is not a field"),
        ({"expr": "x", "muted_until": "tomorrow"}, "muted_until"),
        (RECORD | {"metric": "boiler_temp"}, "feeds itself"),
        (RECORD | {"groups": None}, "groups is required"),
        (RECORD | {"expr": "x @ 5"}, "must not use @"),
        (RECORD | {"expr": 'sum by (v) (count_values("v", x))'}, "must not use count_values"),
        (RECORD | {"every": "1s", "from": "1980-01-01T00:00:00Z"}, "steps back"),
    ],
)
def test_invalid_rule_is_a_422_that_names_its_cause(shared_domain, body, cause):
    response = shared_domain.http.put("/metric/rules/bad", json=body)
    assert response.status_code == 422
    assert cause in response.json()["message"]
    assert shared_domain.call("GET", "/metric/rules") == {"rules": []}


def test_narrow_token_neither_sees_wider_rules_nor_reads_more_through_its_own(domain):
    publish_temperatures(domain, 95)
    domain.call("PUT", "/metric/rules/wide", {"expr": "boiler_temp > 80"})
    claims = [{"groups": ["0200"], "flags": "PSW"}]
    narrow = Domain(domain.server, domain.name, domain.call("POST", "/tokens", {"claims": claims})["token"])
    narrow.call("PUT", "/metric/rules/own", {"expr": "boiler_temp > 80"})
    wait_until(lambda: list_alerts(domain) and narrow.call("GET", "/metric/rules/own")["health"] == "ok")
    assert [rule["name"] for rule in narrow.call("GET", "/metric/rules")["rules"]] == ["own"]
    assert list_alerts(narrow) == narrow.call("GET", "/metric/alerts/history")["transitions"] == []
    assert narrow.call("GET", "/metric/alerts")["hidden_rule_count"] == 1
    assert narrow.call("GET", f"{API}/alerts")["data"]["alerts"] == []
    assert narrow.http.get("/metric/rules/wide").status_code == 404
    assert narrow.http.put("/metric/rules/wide", json={"muted_until": None}).status_code == 403
    assert narrow.http.put("/metric/rules/copy", json=RECORD).status_code == 403


def test_rollup_command_records_four_statistics_of_the_stored_history(domain):
    client, hour_ms = PrometheusClient(domain), HOUR // 10**6
    step_ms = (time.time_ns() // HOUR - 3) * hour_ms
    client.add_samples({"__name__": "boiler_temp", "site": "A"}, {step_ms - 2000: 1, step_ms - 1000: 2, step_ms: 6})
    run_cli(domain, "rollup", "boiler_temp", "--every", "1h", "--groups", "0F00-0FFF")
    run_cli(domain, "rule", "record", "total", "sum(boiler_temp)", "--every", "1h", "--groups", "0F00", "--from", "-5h")
    expected = {"boiler_temp:1h:min": 1, "boiler_temp:1h:mean": 3, "boiler_temp:1h:max": 6, "boiler_temp:1h:count": 3}

    def read_results():
        series = client.query_instant('{__name__=~"boiler_temp:1h:.*|total"}', step_ms)
        return {labels["__name__"]: samples[step_ms] for labels, samples in series}

    wait_until(lambda: read_results() == expected | {"total": 6})
    other = run_cli(domain, "rollup", 'boiler_temp{site="B"}', "--every", "1h", "--groups", "0F00", exit_code=1)
    assert "give --name" in other.stderr


def test_demo_adds_an_alert_that_fires(domain):
    run_cli(domain, "demo", "--history", "10m", "--for", "0s")
    (rule,) = domain.call("GET", "/metric/rules")["rules"]
    now_ms = time.time_ns() // 10**6
    ((_, samples),) = PrometheusClient(domain).query_range(rule["expr"], range(now_ms - 600_000, now_ms, 10_000))
    assert 10 < len(samples) < 55


def test_unsent_notifications_survive_kill_9(own_server, webhook):
    domain, webhook.status = own_server.open_default_domain(), 503
    run_channel_command(domain, "add", "ops", webhook.url)
    domain.call("PUT", "/metric/rules/hot", HOT)
    publish_temperatures(domain, 95)
    wait_until(lambda: webhook.request_count)
    publish_temperatures(domain, 22)
    own_server.kill()
    webhook.status = 200
    own_server.start()
    wait_until(lambda: webhook.list_statuses() == ["firing", "resolved"])


def test_on_postgres_one_node_notifies_and_failover_loses_no_transition(postgres, tmp_path, webhook):
    database = postgres.create_database()
    with Server(tmp_path / "first", database=database) as first:
        on_first = first.create_domain("plant")
        run_channel_command(on_first, "add", "ops", webhook.url)
        on_first.call("PUT", "/metric/rules/hot", HOT)
        wait_until(lambda: on_first.call("GET", "/metric/rules/hot")["health"] == "ok")
        with Server(tmp_path / "second", database=database) as second:
            on_second = Domain(second, "plant", on_first.key)
            publish_temperatures(on_second, 95, 22, 96)
            wait_until(lambda: len(webhook.notifications) == 3)
            wait_until(lambda: on_second.call("GET", "/metric/channels")["channels"][0]["pending"] == 0)
            first.kill()
            publish_temperatures(on_second, 23, 97)
            wait_until(lambda: len(webhook.notifications) >= 5, timeout=90)
            assert [alert["value"] for alert in list_alerts(on_second)] == [97]
    values = [notification["alerts"][0]["annotations"]["value"] for notification in webhook.notifications]
    assert values == ["95", "22", "96", "23", "97"]
