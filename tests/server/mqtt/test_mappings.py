"""Mappings: payloads become labelled series."""

import json
import time
from zoneinfo import ZoneInfo

import pytest

from metric_broker.model.times import parse_time
from metric_broker.server.mqtt.recording.payloads import parse_device_time
from tests.support import mqtt
from tests.support.mqtt import create_mapping, encode_publish, read_series, read_values
from tests.support.server import wait_until
from tests.support.websocket import WebSocketTestClient

WRITER = {"groups": [["0100", "01FF"]], "topics": ["a/#", "b/#"], "flags": "PSW"}


def get_mapping(domain, name="m"):
    return domain.call("GET", f"/metric/mqtt/mappings/{name}")


def test_each_leaf_of_a_payload_is_a_series(domain, connect):
    create_mapping(domain, "m", "a/{room}/state")
    client = connect()
    for index in range(3):
        payload = {"t": index + 0.5, "in": {"list": [-index, None, "1e2"], "ok": index == 1}, "mode": "ab"[index % 2]}
        client.publish("a/hall/state", json.dumps(payload))
    values = read_values(domain)
    del values['m_mode{room="hall"}']
    assert values == {
        'm_t{room="hall"}': [0.5, 1.5, 2.5],
        'm_in_list_0{room="hall"}': [0, -1, -2],
        'm_in_list_2{room="hall"}': [100] * 3,
        'm_in_ok{room="hall"}': [0, 1, 0],
    }
    assert read_values(domain)['m_mode{room="hall"}'] == ["a", "b", "a"]
    listed = {
        series["metric"]: (series["dtype"], series["labels"])
        for series in domain.call("GET", "/metric/series")["series"]
    }
    assert [listed[f"m_{name}"] for name in ("t", "in_ok", "mode")] == [
        (dtype, {"room": "hall"}) for dtype in ("cts_f64", "cts_d8", "cts_d16")
    ]
    assert (get_mapping(domain)["points"], get_mapping(domain)["errors"]) == (15, 0)


def test_a_bare_payload_is_one_series_and_a_wildcard_labels_the_topic(domain, connect):
    create_mapping(domain, "m", "a/#", metric="raw")
    client = connect()
    for payload in ("21.5", " 22\n", "+007", '"8"', "nan", "", "null", "1e-300", "12345678901234567890123"):
        client.publish("a/number", payload)
    for payload in ("ON", "error 12", "error 13", "1.2.3", "ON", "2026-11-02T10:00:00Z"):
        client.publish("a/text", payload)
    assert read_values(domain)['raw{topic="a/number"}'] == [21.5, 22, 7, 8, 1e-300, 12345678901234567890123.0]
    assert read_values(domain)['raw{topic="a/text"}'] == ["ON", "error 12", "error 13", "1.2.3", "ON"]
    assert (get_mapping(domain)["skipped_texts"], get_mapping(domain)["errors"]) == (1, 0)


def test_a_burst_on_one_topic_loses_no_point(domain, connect):
    create_mapping(domain, "m", "a", fields=["v", "w*"])
    client, started_at = connect(), time.time_ns()
    client.send(*(encode_publish("a", f'{{"v":{index},"skipped":1,"wx":-{index}.5}}') for index in range(3000)))
    client.publish("other")
    assert read_values(domain) == {"m_v": list(range(3000)), "m_wx": [-index - 0.5 for index in range(3000)]}
    assert all(started_at <= parse_time(x, "x") <= time.time_ns() for x, _ in read_series(domain)["m_v"])


def test_the_time_field_gives_x_and_a_bad_one_falls_back_to_arrival(domain, connect):
    create_mapping(domain, "m", "a", time_field="meta_time", timezone="Europe/Berlin")
    client = connect()
    times = ["2025-07-01T12:00:00", "2025-07-02T12:00:00.123456789Z", 1751544000.25, 1751630400500, "1751716800"]
    for index, value in enumerate([*times, "1970-01-01T00:00:09", "soon", None, 1e300]):
        client.publish("a", json.dumps({"meta": {"time": value}, "v": index}))
    ((name, points),) = read_series(domain).items()
    assert (name, [y for _, y in points]) == ("m_v", list(range(9)))
    assert [x for x, _ in points[:5]] == [
        *("2025-07-01T10:00:00Z", "2025-07-02T12:00:00.123456789Z", "2025-07-03T12:00:00.25Z"),
        *("2025-07-04T12:00:00.5Z", "2025-07-05T12:00:00Z"),
    ]
    assert get_mapping(domain)["time_fallbacks"] == 4


def test_payloads_that_differ_only_in_timestamps_keep_their_own_times(domain, connect):
    create_mapping(domain, "text", "a", time_field="Time", timezone="Asia/Tokyo", fields=["v", "Start"])
    create_mapping(domain, "epoch", "a", time_field="ts", fields=["v"])
    create_mapping(domain, "arrival", "a")
    client, started_at = connect(), time.time_ns()
    for burst in (range(1), range(1, 4)):
        for day in burst:
            payload = {"Start": "2020-01-01T00:00:00", "v": day, "Time": f"2025-01-0{day}T09:00:00", "ts": day * 10**9}
            client.send(encode_publish("a", json.dumps(payload)))
        client.publish("a", '{"2025-01-01T00:00:00": 7}')
    series = {name: [(parse_time(x, "x"), y) for x, y in points] for name, points in read_series(domain).items()}
    assert [point for point in series["text_v"] if point[1]] == [
        (parse_time(f"2025-01-0{day}T00:00:00Z", "x"), day) for day in (1, 2, 3)
    ]
    assert {y: x for x, y in series["epoch_v"] if y} == {day: day * 10**18 for day in (1, 2, 3)}
    assert all(x >= started_at for name in series for x, y in series[name] if y == 0 or name.startswith("arrival"))
    assert [y for _, y in series["arrival_2025-01-01T00:00:00"]] == [7, 7]
    mappings = [get_mapping(domain, name) for name in ("text", "epoch", "arrival")]
    assert [(info["time_fallbacks"], info["skipped_texts"]) for info in mappings] == [(1, 4), (1, 0), (0, 8)]


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ('{"v": 1,', "not valid JSON"),
        (b"\xff\xfe", "neither JSON nor UTF-8"),
        ('{"v": "1e999"}', "outside the range"),
        ("[" * 70 + "1" + "]" * 70, "json_depth"),
        (json.dumps([1] * 1001), "mqtt_fields_per_message"),
        (json.dumps({"k" * 1001: 1}), "1000"),
    ],
    ids=["json", "binary", "number", "depth", "fields", "name"],
)
def test_a_message_that_cannot_be_recorded_is_delivered_and_counted(domain, connect, payload, cause):
    create_mapping(domain, "m", "a")
    client = connect()
    client.subscribe("a")
    assert [client.publish("a", text) for text in (payload, payload, "5")] == [0, 0, 0]
    assert (len(client.drain()), read_values(domain)) == (3, {"m": [5]})
    info = get_mapping(domain)
    assert (info["errors"], info["health"]) == (2, "ok")
    assert info["last_error"].startswith("a: ") and cause in info["last_error"]


def test_a_full_group_records_the_series_that_fit_and_audits_the_rest(domain, connect):
    create_mapping(domain, "m", "a", groups=["0100"])
    connect().publish("a", json.dumps(list(range(300))))
    assert len(read_values(domain)) == 256
    assert "No cts_f64 Tag is left" in get_mapping(domain)["last_error"]
    (entry,) = wait_until(lambda: domain.call("GET", "/metric/audit", op="pub:error")["entries"])
    assert (entry["group"], entry["code"]) == ("0100", "limit")


def test_points_and_wills_reach_a_websocket_subscriber_live(domain, connect):
    create_mapping(domain, "m", "a/{device}")
    with WebSocketTestClient(domain, "json") as subscriber:
        subscriber.request({"op": "sub-group", "group": "0100", "ack": True})
        client = connect(will=("a/plug", "0", 0, False, b""))
        client.publish("a/plug", '{"v": 1, "w": 2}')
        assert [op["y"] for op in subscriber.receive()] == [1, 2]
        client.close()
        assert [op["y"] for op in subscriber.receive()] == [0]


def test_a_changed_mapping_and_a_deleted_tag_take_effect_at_once(domain, connect):
    client = connect()
    create_mapping(domain, "m", "a")
    client.publish("a", '{"v": 1}')
    create_mapping(domain, "second", "a", fields=["w"])
    domain.call("POST", "/metric/purge", {"target": "0100"})
    domain.call("DELETE", "/metric/tags/0100:4F00")
    domain.call("POST", "/metric/tags/allocate", {"groups": ["0100"], "dtype": "cts_f64", "sources": ["other"]})
    client.publish("a", '{"v": 2}')
    domain.call("DELETE", "/metric/mqtt/mappings/m")
    client.publish("a", '{"v": 3, "w": 4}')
    assert read_values(domain) == {"m_v": [2], "second_w": [4]}


def test_a_mapping_runs_with_what_is_left_of_its_keys_claims(domain, connect):
    key, client = domain.with_claims(WRITER), connect()
    key_path = f"/keys/{key.call('GET', '/me')['id']}"
    assert key.http.put("/metric/mqtt/mappings/m", json={"topic": "{x}/v", "groups": ["0100"]}).status_code == 403
    assert key.http.put("/metric/mqtt/mappings/m", json={"topic": "a/#", "groups": ["0200"]}).status_code == 403
    create_mapping(key, "m", "a/{x}")
    domain.call("PUT", key_path, {"claims": [{**WRITER, "topics": ["a/kept"]}]})
    for topic in ("a/kept", "a/lost"):
        client.publish(topic, "1")
    domain.call("DELETE", key_path)
    client.publish("a/kept", "2")
    assert read_values(domain) == {'m{x="kept"}': [1]}
    assert get_mapping(domain)["health"] == "stopped" and "revoked" in get_mapping(domain)["last_error"]


def test_only_its_key_or_an_admin_changes_a_mapping(domain):
    create_mapping(domain.with_claims(WRITER), "m", "a/#")
    other, stranger = domain.with_claims(WRITER), domain.with_claims({**WRITER, "topics": ["b/#"]})
    assert other.http.delete("/metric/mqtt/mappings/m").status_code == 403
    assert [mapping["name"] for mapping in other.call("GET", "/metric/mqtt/mappings")["mappings"]] == ["m"]
    assert stranger.call("GET", "/metric/mqtt/mappings") == {"mappings": []}
    assert stranger.http.get("/metric/mqtt/mappings/m").status_code == 403
    domain.call("DELETE", "/metric/mqtt/mappings/m")
    assert domain.http.get("/metric/mqtt/mappings/m").status_code == 404


@pytest.mark.parametrize(
    ("fields", "parameter"),
    [
        *(({"topic": topic}, "topic") for topic in ("", "a/#/b", "dev-{id}", "{a}/{a}", "{topic}/+", "$share/g/a")),
        ({"timezone": "Mars/Olympus"}, "timezone"),
        ({"fields": []}, "fields"),
        ({"groups": ["1"]}, "groups"),
    ],
)
def test_an_invalid_mapping_names_its_parameter(domain, fields, parameter):
    response = domain.http.put("/metric/mqtt/mappings/m", json={"topic": "a", "groups": ["0100"], **fields})
    assert response.status_code == 422 and parameter in response.json()["message"]


def test_an_ack_means_that_a_query_sees_the_point(domain, connect):
    create_mapping(domain, "m", "a")
    client = connect()
    client.send(encode_publish("a", "1", 2, 9))
    client.expect(mqtt.PUBREC)
    assert read_values(domain) == {"m": [1]}


def test_no_payload_stops_the_recording_of_others(domain, connect):
    create_mapping(domain, "m", "a/#")
    create_mapping(domain, "timed", "a/#", time_field="t", timezone="Pacific/Kiritimati")
    texts = ["\x1c1", "\uff11", "\ud800", "\0", "0001-01-01T00:00", "9999-12-31T23:59-23:59", "1" * 5000, "-", "-1e19"]
    values = [*map(json.dumps, texts), "1" * 400, "1" * 5000, "1e999", "-1e308", "NaN", "[" * 100_000, "{}", "[[]]"]
    payloads = [*values, *(f'{{"t": {value}, "v": 1}}' for value in values), *(json.dumps({key: 1}) for key in texts)]
    client = connect()
    client.send(*(encode_publish("a/odd", payload) for payload in payloads))
    client.publish("a/plain", "5")
    assert read_values(domain)['m{topic="a/plain"}'] == [5]


def test_a_local_time_that_occurs_twice_is_the_instant_nearest_to_arrival():
    for arrival, expected in (("00:31", "00:30"), ("01:29", "01:30")):
        arrival_time, expected_time = (parse_time(f"2026-10-25T{text}:00Z", "x") for text in (arrival, expected))
        assert parse_device_time("2026-10-25T02:30:00", ZoneInfo("Europe/Berlin"), arrival_time) == expected_time
