"""`?format=rows`, `csv` and `arrow`."""

import csv
import io
from contextlib import closing

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from metric_broker.model.spreadsheets import unescape_cell
from metric_broker.model.times import SECOND
from tests.support.queries import (
    START,
    build_query_body,
    expect_error,
    format_offset,
    open_database,
    publish_noise,
    query,
    seal,
)
from tests.support.websocket import WebSocketTestClient, build_bulk_message

LINE, STATE = "000C:4F01", "000C:4001"
FLAT_FORMATS = ("rows", "csv", "arrow")
TEXTS = ['say "hi", null', "=1+1", "two\r\nlines", "100%b %s", "-5 °C", "a;b\tc", "\\ \u2028 🌡", "long " * 200]


def fetch_query(domain, kind, format, target, **fields):
    response = domain.http.post(
        f"/metric/query/{kind}", params={"format": format}, json=build_query_body(target, **fields)
    )
    assert response.status_code == 200, response.text
    return response


def parse_csv(response):
    assert response.headers["content-type"] == "text/csv; charset=utf-8"
    return list(csv.reader(io.StringIO(response.text, newline="")))


def parse_arrow(response):
    assert response.headers["content-type"] == "application/vnd.apache.arrow.stream"
    actual = pa.ipc.open_stream(response.content).read_all()
    actual.validate(full=True)
    return actual


def test_every_kind_gives_the_same_values_in_every_format(domain):
    domain.publish(LINE, [format_offset(1), format_offset(2), format_offset(7)], [-0.0, 1e300, 0.1])
    domain.publish(STATE, [format_offset(3), format_offset(4)], [1, 255])
    domain.call("PUT", f"/metric/tags/{LINE}", {"name": "boiler"})
    time_range = {"start": format_offset(0), "until": format_offset(9)}
    for kind, fields in {
        "raw": {"order": "desc"},
        "at": {"x": [format_offset(0), format_offset(5)]},
        "resample": {**time_range, "points": 4},
        "plot": {**time_range, "width": 2},
        "aggregate": {**time_range, "every": "3s", "functions": ["max", "count", "mean"]},
    }.items():
        names = fields.get("functions", ["y"])
        header = ["x", "address", "name", *names]
        expected = [
            [x, series["address"], series["name"], *values]
            for series in query(domain, kind, "000C", **fields)["series"]
            for x, *values in zip(series["x"], *(series[name] for name in names), strict=True)
        ]
        rows, text, arrow = (fetch_query(domain, kind, format, "000C", **fields) for format in ("rows", "csv", "arrow"))
        assert rows.json() == [dict(zip(header, row, strict=True)) for row in expected]
        first, *cells = parse_csv(text)
        read = [[x, address, name or None, *(float(y) if y else None for y in ys)] for x, address, name, *ys in cells]
        assert (first, read) == (header, expected)
        in_arrow = [dict(zip(header, [pd.Timestamp(x), *rest], strict=True)) for x, *rest in expected]
        assert parse_arrow(arrow).to_pylist() == pl.read_ipc_stream(arrow.content).to_dicts() == in_arrow
        assert parse_arrow(arrow).to_pandas()["address"].tolist() == [row[1] for row in expected]


def test_an_empty_response_still_has_its_columns(domain):
    assert fetch_query(domain, "raw", "rows", "000C").json() == []
    assert parse_csv(fetch_query(domain, "raw", "csv", "000C")) == [["x", "address", "name", "y"]]
    assert parse_arrow(fetch_query(domain, "raw", "arrow", "000C")).column_names == ["x", "address", "name", "y"]
    assert parse_arrow(fetch_query(domain, "at", "arrow", "000C", x=1)).schema.field("x").type == pa.float64()


def test_64_bit_values_and_nanoseconds_are_exact_in_any_mix(domain):
    values = {"000C:4701": 2**64 - 1, "000C:4B01": -(2**63) + 1, LINE: 0.1}
    time = "2026-11-02T10:00:00.000000001Z"
    for count, (address, y) in enumerate(values.items(), 1):
        domain.publish(address, [time], [y if address == LINE else str(y)])
        for target, ys in ((address, [y]), ("000C", list(values.values())[:count])):
            arrow = parse_arrow(fetch_query(domain, "raw", "arrow", target))
            assert (arrow["y"].to_pylist(), arrow["x"][0].value) == (ys, START + 1)
    assert [row[::3] for row in parse_csv(fetch_query(domain, "raw", "csv", "000C"))[1:]] == [
        [time, str(y)] for y in values.values()
    ]
    assert [row["y"] for row in fetch_query(domain, "raw", "rows", "000C").json()] == [
        str(2**64 - 1),
        str(1 - 2**63),
        0.1,
    ]


def test_arrow_declines_to_mix_times_and_floats_in_x(domain):
    domain.publish(LINE, [format_offset(0)], [1])
    domain.publish("000C:6F01", [-1.5], [2])
    assert "from" in expect_error(domain, "POST", "/query/raw?format=arrow", build_query_body("000C"))
    assert parse_arrow(fetch_query(domain, "raw", "arrow", "000C", until=0))["x"].to_pylist() == [-1.5]
    assert [row[0] for row in parse_csv(fetch_query(domain, "raw", "csv", "000C"))] == ["x", format_offset(0), "-1.5"]


@pytest.mark.parametrize(("option", "expected"), [("", [1, 1, 1]), ("&run_ends=true", [3])])
def test_a_raw_arrow_batch_holds_one_series_unless_run_ends_are_requested(domain, option, expected):
    for index in range(3):
        domain.publish(f"000C:4F0{index}", [format_offset(0), format_offset(1)], [index, index])
    response = domain.http.post(f"/metric/query/raw?format=arrow{option}", json=build_query_body("000C"))
    batches = list(pa.ipc.open_stream(response.content))
    assert [len(set(batch["address"].to_pylist())) for batch in batches] == expected
    rows = pa.Table.from_batches(batches).select(["address", "y"]).to_pylist()
    assert rows == [{"address": f"000C:4F0{index}", "y": index} for index in (0, 0, 1, 1, 2, 2)]


def test_names_and_texts_stay_text(domain):
    times = [f"2020-01-01T00:00:0{second}Z" for second in range(3)]
    domain.publish(STATE, times[:2], [1, 2])
    durations = {"start": times[0], "until": times[2], "functions": ["durations"]}
    for text in TEXTS:
        domain.call("PUT", "/metric/discriminations/texts", {"items": {"1": text}})
        domain.call("PUT", f"/metric/tags/{STATE}", {"name": text, "discrimination": "texts"})
        assert [(row["name"], row["y"]) for row in fetch_query(domain, "raw", "rows", STATE).json()] == [
            (text, text),
            (text, 2),
        ]
        _, (_, _, name, y), (*_, key) = parse_csv(fetch_query(domain, "raw", "csv", STATE))
        assert (unescape_cell(name), unescape_cell(y), key) == (text, text, "2")
        assert not name.startswith(("=", "-")) and not y.startswith(("=", "-"))
        assert fetch_query(domain, "aggregate", "rows", STATE, **durations).json()[0]["durations"] == {text: 1, "2": 1}
        assert parse_csv(fetch_query(domain, "aggregate", "csv", STATE, **durations))[1][3].endswith(',"2":1.0}')
        [row] = parse_arrow(fetch_query(domain, "aggregate", "arrow", STATE, **durations)).to_pylist()
        assert (row["name"], dict(row["durations"])) == (text, {text: 1, "2": 1})


def test_csv_and_arrow_stream_past_the_limit_where_rows_are_rejected(domain):
    x, y = publish_noise(domain, LINE, 1_000_001)
    arrow = parse_arrow(fetch_query(domain, "raw", "arrow", LINE))
    assert np.array_equal(arrow["x"].cast(pa.int64()), x) and np.array_equal(arrow["y"], y)
    assert np.array_equal(pl.read_csv(fetch_query(domain, "raw", "csv", LINE, order="desc").content)["y"], y[::-1])
    assert len(parse_csv(fetch_query(domain, "raw", "csv", LINE, limit=5))) == 6
    page = query(domain, "raw", LINE)
    assert page["series"][0]["y"] == y[:100_000].tolist()
    assert "narrow" in expect_error(domain, "POST", "/query/raw?format=rows", build_query_body(LINE), code="limit")
    assert "page" in expect_error(domain, "POST", "/query/raw?format=csv", build_query_body(LINE, page=page["next"]))
    assert [row["y"] for row in fetch_query(domain, "raw", "rows", LINE, until=format_offset(40_000)).json()] == y[
        :40_000
    ].tolist()


def test_the_states_of_all_series_count_towards_the_limit(domain):
    for tag in range(4):
        domain.publish(f"000C:410{tag}", [f"2020-01-01T00:00:00.{n:03}Z" for n in range(1000)], range(1000))
    time_range = {"start": "2020-01-01T00:00:00Z", "until": "2020-01-03T21:26:40Z"}
    body = build_query_body("000C", **time_range, every="1s", functions=["durations"], interpolation="next")
    assert "has over 1,000,000" in expect_error(domain, "POST", "/query/aggregate", body, code="limit")


def test_corruption_breaks_a_transfer_visibly_and_never_shortens_a_response(new_server):
    with new_server() as server:
        domain = server.open_default_domain()
        publish_noise(domain, LINE, 600_000)
        seal(domain)
        corrupt_last_chunk(server)
        for format in ("csv", "arrow"):
            with pytest.raises(httpx.TransportError):
                fetch_query(domain, "raw", format, LINE)
        assert "corrupt" in expect_error(
            domain, "POST", "/query/raw", build_query_body(LINE, order="desc"), 503, "internal"
        )
        assert len(query(domain, "raw", LINE, until=format_offset(10))["series"][0]["y"]) == 10
        # A purge that reaches into the corrupt chunk sets it aside, and here leaves the series nothing else.
        domain.call("POST", "/metric/purge", {"target": LINE, "until": format_offset(599_999)})
        assert "corrupt" in expect_error(domain, "POST", "/query/raw", build_query_body("000C"), 503, "internal")
        domain.publish(LINE, [format_offset(0)], [1])
        assert "corrupt" in expect_error(domain, "GET", "/snapshot", None, 503, "internal")
        domain.publish(LINE, [format_offset(600_000)], [2])
        assert domain.call("GET", "/metric/snapshot")["series"][0]["y"] == [2]


def corrupt_last_chunk(server):
    with closing(open_database(server.data, server.database)) as database, database.write() as transaction:
        transaction.query("UPDATE chunks SET data = ? WHERE last_x = (SELECT max(last_x) FROM chunks)", bytes(50))


def test_many_series_of_every_length_agree_across_formats(domain):
    """They cross the bounds on the series and on the rows of a slice, and some have no point in the range."""
    lengths = np.array([0, 20_000, *np.random.default_rng(1).integers(4, size=1100)]) + 1
    series = np.arange(len(lengths)).repeat(lengths)
    seconds = np.concatenate([np.arange(-1, length - 1) for length in lengths])
    y = np.where(series % 2, seconds / 3, seconds)
    with WebSocketTestClient(domain, "bytes") as device:
        for group in np.unique(series // 256):
            for rows in np.array_split((series // 256 == group).nonzero()[0], 25):
                tags, x = 0x4F00 + series[rows] % 256, START + seconds[rows] * SECOND
                device.exchange(build_bulk_message(int(group), tags, x, y[rows]))
    domain.call("PUT", "/metric/tags/0000:4F01", {"name": "long, " * 100})
    selection = {"groups": [["0000", "00FF"]], "start": format_offset(0)}
    for kind, fields in {"raw": {}, "resample": {"until": format_offset(2), "points": 3}}.items():
        expected = [
            [x, entry["address"], entry["name"], value]
            for entry in query(domain, kind, "0000", **selection, **fields)["series"]
            for x, value in zip(entry["x"], entry["y"], strict=True)
        ]
        assert kind != "raw" or [row[3] for row in expected] == y[seconds >= 0].tolist()
        rows, text, arrow = (fetch_query(domain, kind, name, "0000", **selection, **fields) for name in FLAT_FORMATS)
        assert [list(row.values()) for row in rows.json()] == expected
        assert [[x, address, name or None, float(value)] for x, address, name, value in parse_csv(text)[1:]] == expected
        assert [list(row.values()) for row in parse_arrow(arrow).drop_columns("x").to_pylist()] == [
            row[1:] for row in expected
        ]
