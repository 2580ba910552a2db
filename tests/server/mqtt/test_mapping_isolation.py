"""A mapping shows no topic beyond a credential's claims, and its patterns cost the event loop nothing."""

from fnmatch import fnmatchcase

import pytest

from metric_broker.server.mqtt.recording.mapping import CompiledMapping, Mapping
from tests.support.mqtt import create_mapping
from tests.support.queries import expect_error
from tests.support.server import wait_until

GROUPS = [["0100", "01FF"]]


def test_the_creator_of_a_mapping_sees_no_error_on_a_topic_that_an_admin_gave_it(domain, connect):
    creator = domain.with_claims({"groups": GROUPS, "topics": ["a/#"], "flags": "PSW"})
    create_mapping(creator, "m", "a/#")
    create_mapping(domain, "m", "b/#")
    connect().publish("b/secret", b"{invalid")
    assert "b/secret" in wait_until(lambda: domain.call("GET", "/metric/mqtt/mappings/m")["last_error"])
    assert "secret" not in str(creator.call("GET", "/metric/mqtt/mappings"))


@pytest.mark.parametrize(
    "pattern", ["ENERGY_*", "*a*b*", "?", "[a-c]_[!0-4]", "[]a]", "[!]]", "[", "a[b", "[!]", "a.b (°C)|#", "[^&~-]"]
)
def test_field_patterns_match_as_globs(pattern):
    mapping = CompiledMapping(Mapping(topic="a", groups=GROUPS, metric="m", fields=[pattern, "other"]))
    paths = ["", "ENERGY_", "ENERGY_x\ny", "xaxb", "ba", "°", "b_5", "b_4", "]", "a", "[", "a[b", "[!]", "^", "-"]
    for path in [*paths, "a.b (°C)|#", "other", "others"]:
        assert mapping.matches_field(path) == (path == "other" or fnmatchcase(path, pattern)), path


def test_costly_field_patterns_are_rejected_and_only_after_the_claims(domain):
    body = {"topic": "a", "groups": GROUPS, "fields": ["[!-\uffff]" * 200] * 100}
    reader = domain.with_claims({"groups": GROUPS, "flags": "PS"})
    expect_error(reader, "PUT", "/mqtt/mappings/m", body, 403, "forbidden")
    assert "fields" in expect_error(domain, "PUT", "/mqtt/mappings/m", body, code="limit")
