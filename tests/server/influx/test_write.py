"""InfluxDB's write API, on a real server."""

import base64
import gzip
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from influxdb_client import InfluxDBClient, Point, WritePrecision
from influxdb_client.client.write_api import SYNCHRONOUS
from influxdb_client.rest import ApiException

from metric_broker.model import limits
from metric_broker.model.times import HOUR, format_time, parse_time
from tests.support.queries import expect_error
from tests.support.server import Domain


def write_lines(domain, body, bucket="000C", headers=None, **params):
    url = f"{domain.url}/api/v2/write"
    return domain.http.post(url, content=body, params={"bucket": bucket, "precision": "ns", **params}, headers=headers)


def read_all_series(domain):
    """Return the points of each series, by name and dtype."""
    series = domain.call("POST", "/metric/query/raw", {"groups": [["0000", "FFFF"]], "limit": 1_000_000})["series"]
    return {(s["name"], s["dtype"]): list(zip(map(parse_time, s["x"]), s["y"], strict=True)) for s in series}


def list_bad_lines(response):
    assert response.status_code == 400
    assert response.json()["error"] == response.json()["message"]
    assert response.json()["error"].startswith("partial write")
    return [int(number) for number in re.findall(r"line (\d+):", response.json()["error"])]


def test_influxdbs_own_client_writes_every_type(domain):
    point = Point("boiler room").tag("site", "a,b=c").tag("floor", "1").time(1_700_000_000_123, WritePrecision.MS)
    point.field("°C", 21.5).field("starts", -(2**63)).field("on", True).field("note", 'two\n"lines" v=1\\')
    with InfluxDBClient(domain.url, domain.key, org="any", enable_gzip=True) as client:
        assert client.ping()
        writer = client.write_api(SYNCHRONOUS)
        writer.write("000C", record=[point, "meter total=18446744073709551615u 5"])
        with pytest.raises(ApiException, match="partial write: line 1"):
            writer.write("000C", record="meter total=")
    x, source = 1_700_000_000_123_000_000, "boiler room,floor=1,site=a,b=c"
    assert read_all_series(domain) == {
        (f"{source} °C", "cts_f64"): [(x, 21.5)],
        (f"{source} starts", "cts_i64"): [(x, str(-(2**63)))],
        (f"{source} on", "cts_d8"): [(x, 1)],
        (f"{source} note", "cts_d16"): [(x, 'two\n"lines" v=1\\')],
        ("meter total", "cts_u64"): [(5, str(2**64 - 1))],
    }


def test_a_source_keeps_one_tag_however_its_tags_are_ordered_and_after_a_rename(domain):
    assert write_lines(domain, "m,b=2,a=1 v=1 1\nm,a=1,b=2 v=2 2").status_code == 204
    body = {"groups": ["000C"], "dtype": "cts_f64", "sources": ["m,a=1,b=2 v"]}
    assert domain.call("POST", "/metric/tags/allocate", body) == {"addresses": ["000C:4F00"]}
    domain.call("PUT", "/metric/tags/000C:4F00", {"name": "renamed"})
    assert write_lines(domain, "m,b=2,a=1 v=3 3").status_code == 204
    assert read_all_series(domain) == {("renamed", "cts_f64"): [(1, 1), (2, 2), (3, 3)]}


def test_a_tag_that_went_to_another_source_gets_no_points_of_the_old_one(domain):
    write_lines(domain, "old v=1 1")
    write_lines(domain, "old v=1 1")
    domain.call("POST", "/metric/purge", {"target": "000C"})
    domain.call("DELETE", "/metric/tags/000C:4F00")
    write_lines(domain, "new v=2 2")
    write_lines(domain, "old v=3 3")
    assert read_all_series(domain) == {("new v", "cts_f64"): [(2, 2)], ("old v", "cts_f64"): [(3, 3)]}


def test_domains_and_buckets_share_no_sources(server, domain):
    other = server.create_domain(f"{domain.name}-other")
    write_lines(domain, "a v=1 1\nb v=2 1")
    write_lines(domain, "b v=3 1", bucket="000D")
    write_lines(other, "b v=4 1")
    assert [domain.read_points(address)[0][1] for address in ("000C:4F00", "000C:4F01", "000D:4F00")] == [1, 2, 3]
    assert read_all_series(other) == {("b v", "cts_f64"): [(1, 4)]}


def test_every_way_to_send_the_credential_works_and_none_is_logged(domain):
    basic = base64.b64encode(f"user:{domain.key}".encode()).decode()
    headers = [f"Token {domain.key}", f"Token user:{domain.key}", f"Bearer {domain.key}", f"Basic {basic}"]
    url = f"{domain.url}/write?db=000C&precision=n&rp=autogen&consistency=any"
    for x, header in enumerate(headers):
        assert httpx.post(url, content=f"m v=1 {x}", headers={"Authorization": header}).status_code == 204
    assert httpx.post(f"{url}&u=user&p={domain.key}", content="m v=1 4").status_code == 204
    for header in ("", "Token wrong", "Basic !", "Basic /w==", f"Digest {domain.key}"):
        assert httpx.post(url, content="m v=1 5", headers={"Authorization": header}).status_code == 401
    assert len(domain.read_points("000C:4F00")) == 5
    assert domain.key not in domain.server.log.read_text()


def test_a_key_needs_p_on_the_whole_bucket(domain):
    sender = domain.with_claims({"groups": ["000C"], "flags": "P"}, {"groups": ["000D"], "flags": "S"})
    write_lines(domain, "m v=1 1", bucket="000C-000D")
    assert write_lines(sender, "m v=2 2", bucket="000C-000D").status_code == 403
    assert write_lines(sender, "m v=3 3", bucket="000C/autogen").status_code == 204
    assert read_all_series(domain) == {("m v", "cts_f64"): [(1, 1), (3, 3)]}


def test_each_precision_scales_the_time(domain):
    units = {"n": 1, "ns": 1, "u": 10**3, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 6 * 10**10, "h": 36 * 10**11}
    for precision in units:
        assert write_lines(domain, f"m {precision}=1 7", precision=precision).status_code == 204
    assert read_all_series(domain) == {(f"m {name}", "cts_f64"): [(7 * unit, 1)] for name, unit in units.items()}


def test_lines_with_no_time_are_now_and_replace_nothing(domain):
    before = time.time_ns()
    write_lines(domain, "m,a=1,b=2 v=1,w=1\nother v=0\nm,b=2,a=1 v=2,w=2", precision="h")
    write_lines(domain, "m,a=1,b=2 v=3,w=3", precision="h")
    points = read_all_series(domain)
    xs, ys = zip(*points["m,a=1,b=2 v", "cts_f64"], strict=True)
    assert ys == (1, 2, 3)
    assert before <= xs[0] < xs[-1] <= time.time_ns()
    assert points["m,a=1,b=2 w", "cts_f64"] == points["m,a=1,b=2 v", "cts_f64"]
    assert points["other v", "cts_f64"] == [(xs[0], 0)]


def test_valid_lines_are_stored_beside_invalid_ones_which_are_named(domain):
    body = '\ufeff# note\r\nm v=1,s="a\nb" 1\r\nm v=2,w=oops 2\n\nm,a=1,a=2 v=3,w=3 3\nm v=4 4\nm v=5 -5'
    response = write_lines(domain, body)
    assert list_bad_lines(response) == [4, 6, 8]
    assert 'line 6: the tag "a" is given twice' in response.json()["message"]
    assert read_all_series(domain) == {("m v", "cts_f64"): [(1, 1), (4, 4)], ("m s", "cts_d16"): [(1, "a\nb")]}


def test_lines_with_no_tag_left_are_named_and_a_range_has_more(domain):
    body = "".join(f"m,n={n} v={n} 1\n" for n in range(258)) + "m count=1i 1"
    response = write_lines(domain, body)
    assert list_bad_lines(response) == [257, 258]
    assert "no cts_f64 Tag is left" in response.json()["message"]
    assert len(read_all_series(domain)) == 257
    assert write_lines(domain, body, bucket="000C-000D").status_code == 204
    assert len(domain.call("GET", "/metric/series")["series"]) == 259


def test_a_long_chunked_gzipped_body_is_stored_in_order(domain):
    lines = [f"m,n={row % 3} v={row} {row % 90_000}" for row in range(120_000)]
    lines[110_000] = "bad"
    gzipped = gzip.compress("\n".join(lines).encode())
    response = write_lines(domain, iter([gzipped[:1000], gzipped[1000:]]), headers={"Content-Encoding": "gzip"})
    assert list_bad_lines(response) == [110_001]
    latest = {row % 90_000: row for row in range(120_000) if row != 110_000}
    assert sorted(point for points in read_all_series(domain).values() for point in points) == sorted(latest.items())


def test_only_the_first_bad_lines_are_named_and_the_rest_counted(domain):
    response = write_lines(domain, "x\n" * 60_000)
    assert list_bad_lines(response) == list(range(1, limits.BAD_LINES_NAMED + 1))
    assert f"and {60_000 - limits.BAD_LINES_NAMED} more" in response.json()["message"]


@pytest.mark.parametrize("body", ["", "\n", "# only a comment", 'm s="2026-11-02T10:00:00Z"'])
def test_a_body_with_nothing_to_store_succeeds(domain, body):
    assert write_lines(domain, body).status_code == 204
    assert read_all_series(domain) == {}


def test_a_rejected_request_names_its_cause_and_stores_nothing(domain):
    gzipped = {"Content-Encoding": "gzip"}
    for response, status, cause in (
        (write_lines(domain, "m v=1", bucket=""), 400, "bucket is missing"),
        (write_lines(domain, "m v=1", bucket="telegraf"), 404, "must be a Group"),
        (write_lines(domain, "m v=1", precision="d"), 400, "precision"),
        (write_lines(domain, "m v=1", headers=gzipped), 400, "gzip"),
        (write_lines(domain, gzip.compress(b"m v=1\n" * 6_000_000, 1), headers=gzipped), 413, "32 MiB"),
    ):
        assert response.status_code == status
        assert cause in response.json()["error"]
    assert read_all_series(domain) == {}


def test_senders_that_bring_the_same_new_sources_at_once_share_their_tags(domain):
    bodies = ["".join(f"m,n={n} v={n} {x}\n" for n in range(x, 200)) for x in range(8)]
    with ThreadPoolExecutor(8) as senders:
        assert {response.status_code for response in senders.map(lambda body: write_lines(domain, body), bodies)} == {
            204
        }
    assert len(domain.call("GET", "/metric/series")["series"]) == 200
    assert read_all_series(domain) == {
        (f"m,n={n} v", "cts_f64"): [(x, n) for x in range(min(n + 1, 8))] for n in range(200)
    }


def test_what_cannot_be_stored_is_a_503_and_a_retry_stores_it(own_server):
    domain, pid = own_server.open_default_domain(), own_server.process.pid
    write_lines(domain, "known v=1 1")
    original_limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, original_limits[1]))
    bodies = ["known v=2 2\nbad", "new v=3 3"]
    for body in bodies:
        response = write_lines(domain, body)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    resource.prlimit(pid, resource.RLIMIT_FSIZE, original_limits)
    assert [write_lines(domain, body).status_code for body in bodies] == [400, 204]
    assert read_all_series(domain) == {("known v", "cts_f64"): [(1, 1), (2, 2)], ("new v", "cts_f64"): [(3, 3)]}


def test_the_requests_that_senders_make_before_writing_succeed(domain):
    assert httpx.get(f"{domain.url}/ping").status_code == httpx.head(f"{domain.url}/ping").status_code == 204
    verbose = httpx.get(f"{domain.url}/ping?verbose=true")
    assert (verbose.status_code, verbose.json()) == (200, {"version": verbose.headers["X-Influxdb-Version"]})
    assert httpx.get(f"{domain.url}/ping?verbose=false").status_code == 204
    url, create = f"{domain.url}/query", {"q": 'CREATE DATABASE "000C"'}
    for response in (domain.http.post(url, data=create), domain.http.post(url, params=create)):
        assert (response.status_code, response.json()) == (200, {"results": [{"statement_id": 0}]})
    assert httpx.post(url, data=create).status_code == 401
    for statement in ("DROP DATABASE x", "CREATE DATABASE x; DROP DATABASE x", ""):
        assert domain.http.post(url, data={"q": statement}).status_code == 400


def test_without_precision_a_time_in_1970_is_a_bad_line(domain):
    body = "shed temp=1 1743588000\nshed temp=2 1743588000000000\nshed temp=3 1743588000000000000"
    response = domain.http.post(f"{domain.url}/write?db=000C", content=body)
    assert list_bad_lines(response) == [1, 2]
    assert "precision" in response.json()["error"]
    assert read_all_series(domain) == {("shed temp", "cts_f64"): [(1743588000 * 10**9, 3)]}


def test_a_value_that_is_not_finite_is_named_and_the_other_fields_are_stored(domain):
    response = write_lines(domain, "m a=1,rate=nan,b=2i 1\nm rate=-Inf 2\nm rate=3 3")
    assert list_bad_lines(response) == [1, 2]
    assert 'line 1: field "rate" has the value "nan"' in response.json()["error"]
    assert read_all_series(domain) == {
        ("m a", "cts_f64"): [(1, 1)],
        ("m b", "cts_i64"): [(1, "2")],
        ("m rate", "cts_f64"): [(3, 3)],
    }


def list_series(domain, *fields):
    return [tuple(series[field] for field in fields) for series in domain.call("GET", "/metric/series")["series"]]


def test_a_field_gets_an_unescaped_name_metric_and_labels_which_later_writes_keep(domain):
    line = r'boiler\ room,site=a\,b\=c,path=C:\x,q="°" temp\ 1=1 1'
    assert write_lines(domain, line).status_code == 204
    assert list_series(domain, "source", "name", "metric", "labels") == [
        (
            r'boiler\ room,path=C:\x,q="°",site=a\,b\=c temp\ 1',
            r'boiler room,path=C:\x,q="°",site=a,b=c temp 1',
            "boiler room_temp 1",
            {"path": r"C:\x", "q": '"°"', "site": "a,b=c"},
        )
    ]
    domain.call("PUT", "/metric/tags/000C:4F00", {"metric": "temp", "labels": {"site": "B"}})
    write_lines(domain, line.replace("=1 1", "=2 2"), bucket="000C-000D")
    assert list_series(domain, "metric", "labels", "count") == [("temp", {"site": "B"}, 2)]


def test_tags_that_cannot_be_labels_still_give_their_own_series(domain):
    many = ",".join(f"{index:02}=x" for index in range(limits.LABELS_PER_TAG))
    assert write_lines(domain, f"m,__name__=a v=1\nm,{many},z=1 v=1\nm,{many},z=2 v=1").status_code == 204
    assert [(metric, len(labels)) for metric, labels in list_series(domain, "metric", "labels")] == [
        ("m_v", 0),
        ("m_v", 64),
        ("m_v", 64),
    ]


def test_a_named_bucket_stands_for_the_groups_with_p_and_keeps_its_series_apart(domain):
    sender = domain.with_claims({"groups": [["0100", "01FF"]], "flags": "P"}, {"groups": ["0001"], "flags": "S"})
    for x, bucket in enumerate(["telegraf", "telegraf/autogen", "other", "0100"]):
        assert write_lines(sender, f"cpu v=1 {x}", bucket=bucket).status_code == 204
    assert write_lines(domain, "cpu v=1 9", bucket="other", groups="0100-01FF").status_code == 204
    for bucket in ("telegraf", "other"):
        write_lines(sender, "postgresql,db=shop v=1 1", bucket=bucket)
    assert list_series(domain, "address", "labels", "count") == [
        ("0100:4F00", {"db": "telegraf"}, 2),
        ("0100:4F01", {"db": "other"}, 2),
        ("0100:4F02", {}, 1),
        ("0100:4F03", {"db": "shop"}, 1),
        ("0100:4F04", {"db": "shop"}, 1),
    ]
    reader = domain.with_claims({"groups": ["0100"], "flags": "S"})
    admin_token = Domain(domain.server, domain.name, domain.call("POST", "/tokens", {})["token"])
    for response, status in (
        (write_lines(sender, "cpu v=1", bucket="feed-1"), 404),
        (write_lines(sender, "cpu v=1", bucket="01FF-0100"), 404),
        (write_lines(sender, "cpu v=1", bucket="telegraf", groups="0001"), 403),
        (write_lines(reader, "cpu v=1", bucket="telegraf"), 403),
        (write_lines(admin_token, "cpu v=1", bucket="telegraf"), 404),
    ):
        assert response.status_code == status


def test_pump_hours_come_from_text_states_which_another_group_never_sees(domain):
    states = ["OFF", "RUNNING", "RUNNING", "OFF", "RUNNING"]
    for hour, state in enumerate(states):
        assert write_lines(domain, f'pump state="{state}" {hour}', precision="h").status_code == 204
    body = {"groups": ["000C"], "from": format_time(0), "until": format_time(6 * HOUR), "functions": ["durations"]}
    (series,) = domain.call("POST", "/metric/query/aggregate", body)["series"]
    assert (series["dtype"], series["durations"]) == ("cts_d16", [{"OFF": 2 * 3600, "RUNNING": 4 * 3600}])

    tag = domain.call("GET", "/metric/tags/000C:4100")
    path = f"/discriminations/{tag['discrimination']}"
    reader = domain.with_claims({"groups": ["000C"], "flags": "S"})
    assert (tag["text_states"], reader.call("GET", f"/metric{path}")["items"]) == (True, {"1": "OFF", "2": "RUNNING"})
    other = domain.with_claims({"groups": ["000D"], "flags": "PSW"}, {"groups": ["000C"], "flags": "PW"})
    assert other.call("GET", "/metric/discriminations") == {"discriminations": []}
    expect_error(other, "GET", path, None, 404, "not_found")
    expect_error(other, "PUT", "/tags/000D:4100", {"discrimination": tag["discrimination"]})


def test_texts_that_cannot_be_states_are_skipped_counted_and_logged_once(domain):
    def count_skipped():
        return float(
            re.search(r"^metric_broker_skipped_strings\w* (.+)", httpx.get(f"{domain.url}/metrics").text, re.M)[1]
        )

    count_before, max_count = count_skipped(), limits.TEXT_STATES_PER_TAG
    lines = [f'log text="{index}" {index}' for index in range(max_count + 2)]
    lines += [f'log text="7" {max_count + 2}', f'long text="{"°" * 101}",v=1 1', f'fits text="{"°" * 100}" 1']
    body = "\n".join([*lines, 'boot at="2026-11-02 10:00:00" 1']).encode() + b'\nbinary text="\xff" 1'
    for _ in range(2):
        response = write_lines(domain, body)
        assert (response.status_code, response.headers["X-Skipped-String-Fields"]) == (204, "5")
    assert read_all_series(domain) == {
        ("log text", "cts_d16"): [*((index, str(index)) for index in range(max_count)), (max_count + 2, "7")],
        ("fits text", "cts_d16"): [(1, "°" * 100)],
        ("long v", "cts_f64"): [(1, 1)],
    }
    assert count_skipped() >= count_before + 10
    logged = re.findall(rf"Domain {domain.name}: skipping texts of the source '(\w+)", domain.server.log.read_text())
    assert sorted(logged) == ["binary", "boot", "log", "long"]


def test_texts_with_no_tag_left_are_skipped(domain):
    response = write_lines(domain, "".join(f'm,n={index} state="ON" 1\n' for index in range(258)))
    assert (response.status_code, response.headers["X-Skipped-String-Fields"]) == (204, "2")
    assert len(read_all_series(domain)) == 256


def test_cached_state_codes_do_not_outlive_their_tag(domain):
    write_lines(domain, 'm state="A" 1\nm state="B" 2')
    domain.call("POST", "/metric/purge", {"target": "000C"})
    domain.call("PUT", "/metric/tags/000C:4100", {"discrimination": None})
    write_lines(domain, 'm state="B" 3\nm state="C" 4\nm state="A" 5')
    assert read_all_series(domain) == {("m state", "cts_d16"): [(3, "B"), (4, "C"), (5, "A")]}
