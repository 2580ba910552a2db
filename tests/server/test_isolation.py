"""Where two features meet, a credential reads no more than its claims allow, and stalls no other Domain."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from metric_broker.model.errors import ForbiddenError, LimitError
from metric_broker.rules import management
from metric_broker.rules.definitions import parse_rule_expression
from tests.forwarding.harness import get_status, publish_values, start_forward, wait_until_equal
from tests.rules.harness import RuleHarness
from tests.support.queries import expect_error
from tests.support.server import Domain, Server, wait_until

ADDRESS = "000C:4100"
RECORD = {"kind": "record", "expr": "boiler_temp", "metric": "copy", "groups": ["0F00"]}


def test_a_put_without_s_shows_no_stored_name_label_or_source(domain):
    settings = {"name": "secret", "metric": "secret", "labels": {"site": "secret"}, "source": "secret"}
    domain.call("PUT", f"/metric/tags/{ADDRESS}", settings)
    domain.call("PUT", "/metric/groups/000C", {"name": "secret"})
    writer = domain.with_claims({"groups": ["000C"], "flags": "PW"})
    expected = {"address": ADDRESS, "dtype": "cts_d16", "unit": "K"}
    assert writer.call("PUT", f"/metric/tags/{ADDRESS}", {"unit": "K"}) == expected
    assert writer.call("PUT", "/metric/tags", {"tags": [{"address": ADDRESS, "unit": "K"}]}) == {"tags": [expected]}
    assert "secret" not in expect_error(writer, "PUT", f"/tags/{ADDRESS}", {"source": "other"}, 409, "conflict")
    group = writer.call("PUT", "/metric/groups/000C", {"retention_days": 7})
    assert ("name" in group, group["effective"]["retention_days"]) == (False, 7)


def test_a_rejected_text_state_stays_out_of_the_audit_log(domain):
    domain.call("PUT", f"/metric/tags/{ADDRESS}", {"texts": {"1": "ON"}})
    expect_error(domain, "PUT", f"/tags/{ADDRESS}", {"texts": {"1": "secret"}}, 409, "conflict")
    entries = domain.with_claims({"groups": ["000C"], "audit_flags": "W"}).call("GET", "/metric/audit")["entries"]
    assert (entries[0]["code"], "secret" in str(entries)) == ("conflict", False)


def test_a_dashboard_variable_shows_no_label_value_of_an_unreadable_group(domain):
    tags = [
        {"address": ADDRESS, "labels": {"site": "secret"}},
        {"address": "000D:4F00", "labels": {"site": "B", "line": "1"}},
    ]
    domain.call("PUT", "/metric/tags", {"tags": tags})
    variables = [{"label": "site", "value": "secret"}, {"label": "line", "value": "1"}]
    assert domain.call("PUT", "/metric/dashboards/plant", {"variables": variables})["variables"] == variables
    reader = domain.with_claims({"groups": ["000D"], "flags": "S"})
    assert reader.call("GET", "/metric/dashboards/plant")["variables"] == [{"label": "site"}, variables[1]]


def test_the_creator_of_a_rule_cannot_read_what_an_admin_saved_with_wider_claims(domain):
    creator = domain.with_claims({"groups": ["000D"], "flags": "SW"})
    creator.call("PUT", "/metric/rules/hot", {"expr": "own > 1"})
    domain.call("PUT", "/metric/rules/hot", {"expr": "secret > 1", "summary": "secret"})
    for body in ({"every": "20s"}, {"muted_until": "2030-01-01T00:00:00Z"}):
        assert "secret" not in expect_error(creator, "PUT", "/rules/hot", body, 403, "forbidden")
    assert "secret" not in str(creator.call("PUT", "/metric/rules/hot", {"expr": "own > 2"}))
    entries = domain.call("GET", "/metric/audit", op="settings:ok")["entries"]
    assert entries[-1]["detail"]["new"] == {"expr": "own > 1"}


def test_the_expression_of_a_forbidden_rule_is_neither_parsed_nor_cached(tmp_path):
    with RuleHarness(tmp_path) as plant:
        cache_info = parse_rule_expression.cache_info()
        with pytest.raises(ForbiddenError):
            plant.put_rule("hot", plant.create_key(["0100"], "PS"), expr="forbidden > 1")
        assert parse_rule_expression.cache_info() == cache_info


def test_the_cycle_check_of_a_recording_rule_does_not_hold_the_write_lock(tmp_path, monkeypatch):
    is_written = threading.Event()
    with ThreadPoolExecutor(1) as pool, RuleHarness(tmp_path) as plant:

        def write_during_check(*_):
            pool.submit(plant.broker.credentials.create_domain, "other").add_done_callback(lambda _: is_written.set())
            return not is_written.wait(10)

        monkeypatch.setattr(management, "reads_own_output", write_during_check)
        assert plant.put_rule("copy", **RECORD).metric == "copy"


def test_the_cycle_check_of_a_recording_rule_has_a_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr("metric_broker.model.limits.MATCHING_SECONDS", 0.01)
    fields = {"expr": " + ".join(['metric{group=~"x.*"}'] * 50), "groups": [["0000", "FFFF"]]}
    with RuleHarness(tmp_path) as plant, pytest.raises(LimitError, match="feeds itself took over"):
        plant.put_rule("copy", **RECORD | fields)


def test_a_backup_holds_no_forward_key_and_the_forward_resumes_with_one(own_server, domain, tmp_path):
    site, backup = own_server.open_default_domain(), tmp_path / "backup"
    key = domain.with_claims({"groups": [["0100", "01FF"]], "flags": "PW"}).key
    start_forward(site, domain, key=key)
    publish_values(site, "0100:4F00", {0: 0})
    wait_until_equal(site, domain)
    assert own_server.run_command("backup", str(backup)).returncode == 0
    assert [key.encode() in path.read_bytes() for path in backup.iterdir()] == [False]
    own_server.kill()
    with Server(backup) as server:
        restored = Domain(server, site.name, site.key)
        publish_values(restored, "0100:4F00", {1: 1})
        wait_until(lambda: "forward add" in (get_status(restored)["last_error"] or ""))
        start_forward(restored, domain, key=key)
        wait_until_equal(restored, domain)
