"""`expected`: a `PUT` never overwrites a change that its sender has not seen."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from metric_broker.client import Client, ConflictError
from metric_broker.client.tag_changes import apply_tag_changes
from tests.support.queries import expect_error

TAG = "000C:4F00"
MAPPING = {"topic": "a", "groups": ["000C"]}


@pytest.mark.parametrize(
    ("path", "first", "field", "values"),
    [
        ("/metric/discriminations/pump", {"items": {"1": "ON"}}, "items", [{"1": text} for text in "abc"]),
        (f"/metric/tags/{TAG}", {"labels": {"site": "A"}}, "labels", [{"site": text} for text in "abc"]),
        ("/metric/groups/000C", {"name": "first"}, "name", list("abc")),
        ("/metric/defaults", {"retention_days": 7}, "retention_days", [1, 2, 3]),
        ("/metric/rules/hot", {"expr": "temp > 0"}, "expr", [f"temp > {limit}" for limit in (1, 2, 3)]),
        ("/metric/rules/hot", {"expr": "temp", "muted_until": None}, "muted_until", ["2030-01-01T00:00:00Z"] * 3),
        ("/metric/mqtt/mappings/plugs", MAPPING, "topic", list("bcd")),
        ("/keys/{id}", {"name": "first"}, "name", list("abc")),
    ],
)
def test_of_concurrent_editors_exactly_one_wins(domain, path, first, field, values):
    path = path.format(id=domain.call("GET", "/me")["id"])
    domain.call("PUT", path, first)

    def save(value):
        body = (MAPPING if first is MAPPING else {}) | {field: value, "expected": {field: first[field]}}
        return domain.http.put(path, json=body)

    with ThreadPoolExecutor(3) as pool:
        responses = list(pool.map(save, values))
    assert sorted(response.status_code for response in responses) == [200, 409, 409]
    [winner] = [value for value, response in zip(values, responses, strict=True) if response.is_success]
    stored = domain.call("GET", "/me" if path.startswith("/keys") else path)
    assert stored[field] == winner


@pytest.mark.parametrize(
    ("path", "body"),
    [("/discriminations/pump", {"items": {}}), ("/rules/hot", {"expr": "temp"}), ("/mqtt/mappings/plugs", MAPPING)],
)
def test_null_creates_and_never_replaces(domain, path, body):
    assert "does not exist" in expect_error(domain, "PUT", path, body | {"expected": {}}, 409, "conflict")
    domain.call("PUT", f"/metric{path}", body | {"expected": None})
    assert "exists already" in expect_error(domain, "PUT", path, body | {"expected": None}, 409, "conflict")
    assert "nmae" in expect_error(domain, "PUT", path, body | {"expected": {"nmae": 1}})


def test_a_key_without_s_cannot_guess_settings(domain):
    writer = domain.with_claims({"groups": ["000C"], "flags": "W"})
    for path in (f"/tags/{TAG}", "/groups/000C"):
        expect_error(writer, "PUT", path, {"expected": {"name": None}}, 403, "forbidden")


def test_merging_labels_keeps_one_that_another_client_has_just_set(domain, monkeypatch):
    with Client(domain.url, domain.name, domain.key) as client:
        set_tags = client.set_tags

        def set_tags_after_other_client(changes):
            client.set_tag(TAG, labels={"line": "1"})
            return set_tags(changes)

        monkeypatch.setattr(client, "set_tags", set_tags_after_other_client)
        with pytest.raises(ConflictError, match="labels"):
            apply_tag_changes(client, {TAG: {"labels": {"site": "A"}}})
        assert client.tag(TAG)["labels"] == {"line": "1"}
