import asyncio
import logging
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import polars as pl
import pytest
import trustme

from metric_broker.client import (
    AsyncClient,
    BadRequestError,
    Client,
    ConflictError,
    ForbiddenError,
    LimitError,
    NotFoundError,
    OutcomeUnknownError,
    UnauthorizedError,
    UnreachableError,
)
from tests.support.server import Server, wait_until

TEN = 1793613600 * 10**9
SECOND = 10**9


def test_frames_hold_exact_times_and_64_bit_values(client):
    client.publish_arrays("000C:4701", [2**64 - 1, 2**53 + 1], [TEN + 1, 2**63 - 1])
    client.set_tag("000C:4701", name="meter")
    result = client.raw("000C")
    frame = result.to_pandas()
    assert (str(frame["x"].dtype), frame["y"].dtype) == ("datetime64[ns, UTC]", np.uint64)
    assert frame.iloc[0].tolist() == [pd.Timestamp(TEN + 1, tz="UTC"), "000C:4701", "meter", 2**64 - 1]
    assert result.to_polars().with_columns(pl.col("x").cast(pl.Int64)).rows() == [
        (TEN + 1, "000C:4701", "meter", 2**64 - 1),
        (2**63 - 1, "000C:4701", "meter", 2**53 + 1),
    ]


@pytest.mark.parametrize("form", ["to_pandas", "to_polars", "to_arrow"])
@pytest.mark.parametrize("count", [7, 2**64 - 1])
def test_mixed_dtypes_stay_exact_through_a_frame_and_back(client, domain, form, count):
    client.publish_together([("000C:4701", count, TEN), ("000C:4B01", -5, TEN), ("000C:4F01", 0.1, TEN + 1)])
    client.set_tag("000C:4B01", name="only this one")
    before = client.query("raw", "000C")
    frame = getattr(client.raw("000C"), form)()
    assert (frame["y"].to_pylist() if form == "to_arrow" else frame["y"].to_list()) == [count, -5, 0.1]
    assert client.purge("000C") == 3
    assert client.publish_frame(frame) == 3
    assert client.query("raw", "000C") == before


def test_an_empty_result_is_an_empty_frame(client):
    result = client.raw("000C")
    assert result.to_pandas().shape == result.to_polars().shape == (0, 4)


def test_estimates_aggregates_and_plots(client):
    client.publish_arrays("000C:4B01", [2**62 + 1, 10, 20], [TEN, TEN + 4 * SECOND, TEN + 6 * SECOND])
    assert client.at("000C:4B01", [TEN - 1, TEN + 5 * SECOND]).to_polars()["y"].to_list() == [None, 15]
    assert client.at("000C", "2026-11-02T10:00:05Z", interpolation="next").to_polars()["y"].to_list() == [20]
    assert client.resample("000C:4B01", TEN + 4 * SECOND, TEN + 6 * SECOND, 3).to_pandas()["y"].tolist() == [10, 15, 20]
    assert len(client.plot("000C:4B01", TEN, TEN + 7 * SECOND, 100)) == 3
    buckets = client.aggregate("000C:4B01", TEN, TEN + 6 * SECOND, "count,max", every="2s")
    assert buckets.to_polars().select("count", "max").rows() == [(1, 2**62 + 1), (0, None), (1, 10)]
    assert buckets.to_pandas()["max"].tolist() == [2**62 + 1, pd.NA, 10]


def test_batches_stream_under_both_clients(client, domain):
    client.publish_arrays(np.repeat([0xC4F01, 0xC4F02], 2000), np.arange(4000), np.arange(4000))

    async def read():
        async with AsyncClient(domain.url, domain.name, domain.key) as other:
            return [batch async for batch in other.raw_batches("000C")]

    for batches in (client.raw_batches("000C"), asyncio.run(read())):
        assert np.concatenate([batch["y"] for batch in batches]).tolist() == list(range(4000))


def test_an_interrupted_response_is_an_error_and_never_a_shorter_frame(client, proxied_client, proxy):
    client.publish_arrays("000C:4F01", np.zeros(50_000), np.arange(50_000))
    proxy.byte_limits = [300_000]
    with pytest.raises(UnreachableError, match="interrupted"):
        proxied_client.raw("000C")
    proxy.drops_next_response = True
    with pytest.raises(OutcomeUnknownError):
        proxied_client.purge("000C")


def test_an_integer_bound_follows_the_tags_and_is_never_guessed(client):
    client.publish_arrays("000C:4F01", [1, 2], [5, 15])
    client.publish_arrays("000C:6F01", [3, 4], [5, 15])
    assert client.raw("000C:4F01", 10).to_pandas()["y"].tolist() == [2]
    assert client.raw("000C:6F01", 10).to_pandas()["y"].tolist() == [4]
    for invalid_options in ({"start": 10}, {"until": None}, {"end": 10.0}):
        with pytest.raises(BadRequestError):
            client.purge("000C", **invalid_options)
    assert client.purge("000C", start=10.0) == 1
    assert [entry["count"] for entry in client.series()] == [2, 1]


def test_a_list_of_addresses_never_selects_more_than_it_names(client):
    client.publish_arrays(["000C:4F01", "000C:4F02", "000D:4F01", "000D:4F02"], [1, 2, 3, 4], [TEN] * 4)
    addresses = ["000D:4F02", "000C:4F01"]
    padded = addresses + [f"{group:04X}:4F01" for group in range(0x100, 0x400)]
    for selection in (addresses, padded):
        assert client.raw(selection).to_pandas()["y"].tolist() == [1, 4]
        assert [entry["address"] for entry in client.series(selection)] == sorted(addresses)
        assert [entry["y"] for entry in client.snapshot(selection)["series"]] == [[1], [4]]


def test_selectors_and_search_results_work_in_every_call(client):
    sources = [
        {"source": f"boiler {site}", "metric": "boiler_temp", "labels": {"site": site}} for site in ("A", "B, °")
    ]
    first, second = client.allocate("000C-000D", "cts_f64", sources)
    client.publish_arrays([first, first, second], [1, 3, 5], [TEN, TEN + SECOND, TEN])
    selector, start, until = 'boiler_temp{site="A"}', "2026-11-02T10:00:00Z", "2026-11-02T10:01:00Z"
    assert client.raw(selector).to_pandas()["y"].tolist() == [1, 3]
    assert client.raw('{site="B, °"}').to_pandas()["y"].tolist() == [5]
    assert client.raw(client.series(search="° BOILER")).to_pandas()["y"].tolist() == [5]
    statistics = client.aggregate(selector, start, until, ["stddev", "median", "p100"]).to_polars()
    assert statistics.select("stddev", "median", "p100").rows() == [(1, 2, 3)]
    assert client.expr("sum(boiler_temp)", start, "2026-11-02T10:00:02Z", "1s").to_pandas()["y"].tolist() == [6, 8]
    with client.subscribe(selector, since="latest") as subscription:
        client.publish_arrays([second, first], [6, 7], [TEN + 2 * SECOND] * 2)
        assert [subscription.get(20).y for _ in range(2)] == [3, 7]
    with pytest.raises(NotFoundError, match="matches no series"):
        client.subscribe("no_such_metric")
    with pytest.raises(BadRequestError, match="4 hex digits"):
        client.raw("00C")


def test_text_states_backfill_and_bulk_settings(client):
    [(address, codes)] = client.allocate_states("000C", [{"source": "pump", "texts": ["RUNNING", "x" * 101]}])
    client.publish(address, codes.pop("RUNNING"), TEN)
    assert (codes, client.query("raw", address)["series"][0]["y"]) == ({}, ["RUNNING"])
    assert client.publish_together([("000C:1F01", 2.5, TEN + 1)], backfill=True)[0].x == TEN
    tags = client.set_tags([{"address": "000C:1F01", "unit": "bar"}, {"address": address, "name": "P1"}])
    assert [(tag["name"], tag["unit"]) for tag in tags] == [(None, "bar"), ("P1", None)]


def test_a_purge_deletes_nothing_above_max_deleted_and_the_audit_log_filters_it(client):
    client.publish_arrays("000C:4F01", [1, 2], [1, 2])
    with pytest.raises(ConflictError):
        client.purge("000C", max_deleted=1)
    assert client.purge("000C", max_deleted=2) == 2
    with pytest.raises(NotFoundError):
        client.revoke_key("999999")
    assert [entry["op"] for entry in wait_until(lambda: client.audit(code="not_found"))] == ["key:error"]
    assert {entry["op"] for entry in client.audit(op="pub")} == {"pub:ok"}


@pytest.mark.parametrize("status", [502, 504])
def test_a_gateway_error_on_a_write_is_an_unknown_outcome(status):
    class GatewayHandler(BaseHTTPRequestHandler):
        def send_gateway_error(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(status)

        do_GET = do_POST = do_PUT = send_gateway_error

    with HTTPServer(("127.0.0.1", 0), GatewayHandler) as gateway:
        threading.Thread(target=gateway.serve_forever, args=[0.01], daemon=True).start()
        with Client(f"http://127.0.0.1:{gateway.server_port}", key="k") as client:
            for write in (
                lambda: client.publish_together([("000C:3E01", 1)]),
                lambda: client.set_group("000C", name="a"),
            ):
                with pytest.raises(OutcomeUnknownError, match=str(status)):
                    write()
            for read in (client.info, lambda: client.raw("000C")):
                with pytest.raises(UnreachableError, match=str(status)):
                    read()
        gateway.shutdown()


def test_a_snapshot_gives_the_cursor_that_continues_it(client):
    [point] = client.publish_together([("000C:3701", 2**64 - 1)])
    snapshot = client.snapshot("000C")
    client.publish("000C:3701", 2)
    assert snapshot["series"][0]["y"] == [str(point.y)] == [str(2**64 - 1)]
    assert client.subscribe("000C", since=snapshot["seq"]).get(20).y == 2


def test_series_follows_its_pages(client):
    addresses = (np.arange(10_100) // 256 << 16) | 0x3400 | np.arange(10_100) % 256
    client.publish_arrays(addresses, np.zeros(10_100))
    assert len({entry["address"] for entry in client.series()}) == 10_100
    assert [entry["address"] for entry in client.series("0001-0002", tags="3407")] == ["0001:3407", "0002:3407"]


def test_keys_and_tokens(client, domain):
    created = client.create_key("plant", [{"groups": "000C,0064-00C7", "flags": "PS"}], expires_at=2**63 - 1)
    assert client.set_key(created["id"], name="plant-a", expires_at=None)["expires_at"] is None
    with Client(domain.url, domain.name, created["key"]) as plant:
        assert plant.me()["claims"][0]["groups"] == ["000C", ["0064", "00C7"]]
        token = plant.create_token(60, [{"groups": ["000C"], "flags": "S"}])["token"]
    with Client(domain.url, domain.name, token) as browser, pytest.raises(ForbiddenError):
        browser.raw("0064")
    assert "plant-a" in [key["name"] for key in client.list_keys()]
    client.revoke_key(created["id"])
    with pytest.raises(NotFoundError):
        client.revoke_key(created["id"])


def test_settings(client):
    assert client.set_defaults(retention_days=400)["retention_days"] == client.defaults()["retention_days"] == 400
    client.set_group("000C", name="boiler", retention_days=7)
    client.set_group("000C", name=None)
    assert (client.group("000C")["name"], client.groups()[0]["retention_days"]) == (None, 7)
    client.reset_group("000C")
    assert client.group("000C")["effective"]["retention_days"] == 400
    assert client.run_retention() == 0

    [address] = client.allocate("000C", "cts_d8", ["valve"])
    name = "open? #1 50%"
    client.set_discrimination(name, {1: "OPEN"})
    client.set_tag(address, discrimination=name)
    assert (client.tag(address)["name"], client.discrimination(name)["items"]) == ("valve", {"1": "OPEN"})
    with pytest.raises(ConflictError):
        client.delete_discrimination(name)
    client.reset_tag(address)
    client.delete_discrimination(name)
    assert client.discriminations() == []


def test_the_audit_log_is_read_newest_first(client):
    client.publish("000C:3E01", 1)
    client.publish("000C:3E02", 1)
    wait_until(lambda: len(client.audit("000C", start=0)) == 2)
    assert [entry["address"] for entry in client.audit(limit=1)] == ["000C:3E02"]


def test_a_limit_is_told_from_a_bad_request(client):
    client.publish("000C:4F01", 1, TEN)
    with pytest.raises(LimitError):
        client.resample("000C:4F01", TEN, TEN + SECOND, 2_000_000)
    with pytest.raises(BadRequestError, match="evry"):
        client.aggregate("000C:4F01", TEN, TEN + SECOND, ["mean"], evry="1s")


def test_both_clients_have_the_same_calls():
    def list_methods(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert list_methods(Client) == list_methods(AsyncClient)


def test_the_admin_key_is_used_only_when_no_url_is_passed(server, monkeypatch):
    monkeypatch.setenv("METRIC_BROKER_DATA", str(server.data))
    monkeypatch.setenv("METRIC_BROKER_PORT", str(server.port))
    with Client() as client:
        assert client.me()["admin"]
    with pytest.raises(UnauthorizedError, match="needs a key"):
        Client(server.url)
    monkeypatch.setenv("METRIC_BROKER_URL", server.url)
    with pytest.raises(UnauthorizedError, match="needs a key"):
        Client()


def test_tls_is_verified_against_the_passed_authority(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with Server(tmp_path / "data", "--tls-cert", pem, "--tls-key", pem) as server:
        url, key = server.url.replace("http", "https"), (server.data / "admin.key").read_text()
        with Client(url, key=key, ca_file=tmp_path / "ca.pem") as client:
            client.publish("000C:3E01", 1)
            assert len(client.raw("000C")) == 1
        with Client(url, key=key) as client:
            for call in (client.info, lambda: client.subscribe("000C")):
                with pytest.raises(UnreachableError, match="CERTIFICATE_VERIFY_FAILED"):
                    call()


def test_no_key_reaches_a_log_or_an_error(client, domain, caplog):
    with caplog.at_level(logging.DEBUG):
        client.publish("000C:3E01", 1)
        client.info()
    with pytest.raises(UnauthorizedError) as raised:
        Client(domain.url, key=f"{domain.key}\nmore")
    assert caplog.text
    assert domain.key not in caplog.text + str(raised.value) + repr(client.endpoint)


def test_importing_the_client_loads_no_heavy_library():
    code = "import sys, metric_broker.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "metric_broker.client" in loaded
    assert not {"numba", "httpx", "pyarrow", "pandas", "polars", "websockets"} & set(loaded)
