import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest

from metric_broker.client import (
    AsyncClient,
    BadRequestError,
    Client,
    ForbiddenError,
    OutcomeUnknownError,
    PublishError,
    UnauthorizedError,
    UnreachableError,
    format_time,
)
from tests.support.server import find_free_port

TEN = 1793613600 * 10**9


def read_points(client, address):
    frame = client.raw(address).to_polars()
    return frame["x"].cast(pl.Int64).to_list(), frame["y"].to_list()


def test_a_point_comes_back_as_read_points(client, domain):
    before = time.time_ns()
    point = client.publish("000c:3e01", 0.1)
    assert (point.address, point.y) == ("000C:3E01", 0.10000000149011612)
    assert before <= point.x <= time.time_ns()
    assert domain.read_points("000C:3E01") == [(format_time(point.x), point.y)]


def test_a_client_time_point_is_stamped_now_by_default(client):
    assert time.time_ns() <= client.publish("000C:4701", 2**64 - 1).x <= time.time_ns()


def test_arrays_are_stored_when_the_call_returns(client):
    x, y = TEN + np.arange(300_500), np.random.default_rng(1).normal(size=300_500)
    assert client.publish_arrays("000C:4F01", y, x) == 300_500
    assert read_points(client, "000C:4F01") == (x.tolist(), y.tolist())


def test_a_stream_stores_the_parts_before_an_invalid_one(client):
    parts = [("000C:4F01", [float(index)], [TEN + index]) for index in range(4)]
    assert client.publish_stream(parts[:2]) == 2
    with pytest.raises(BadRequestError, match="NaN"):
        client.publish_stream([parts[2], ("000C:4F01", [np.nan], [TEN]), parts[3]])
    assert read_points(client, "000C:4F01") == ([TEN, TEN + 1, TEN + 2], [0.0, 1.0, 2.0])


def test_many_series_of_several_dtypes_go_in_one_call(client):
    addresses = np.tile([0xC4F01, 0xD4B01, 0xC4F02], 1000)
    assert client.publish_arrays(addresses, np.arange(3000), np.arange(3000)) == 3000
    assert read_points(client, "000D:4B01") == (list(range(1, 3000, 3)),) * 2
    assert read_points(client, "000C:4F02") == (list(range(2, 3000, 3)),) * 2


def test_one_bad_value_stores_nothing(client):
    with pytest.raises(BadRequestError, match="row 4999"):
        client.publish_arrays("000C:4401", [*[1] * 4999, 300], range(5000))
    assert client.series() == []


def test_a_wide_frame_takes_x_from_its_index(client):
    index = pd.to_datetime([TEN, TEN + 1], utc=True)
    frame = pd.DataFrame({"heat": [1.5, np.nan], "on": [True, False], "note": ["a", "b"]}, index)
    assert client.publish_frame(frame, {"heat": "000C:4F01", "on": "000C:4001"}) == 3
    assert read_points(client, "000C:4F01") == ([TEN], [1.5])
    assert read_points(client, "000C:4001") == ([TEN, TEN + 1], [1, 0])


def test_every_rejected_point_is_listed_and_the_others_are_read_points(client, domain):
    limited = domain.with_claims({"groups": ["000C"], "flags": "P"})
    is_allowed = np.random.default_rng(2).random(3500) < 0.5
    is_allowed[[999, 1999]] = True, False  # The pubs that ask for the ack.
    with Client(domain.url, domain.name, limited.key) as device:
        with pytest.raises(PublishError, match="Missing P claim on Group 000D") as raised:
            device.publish_arrays(np.where(is_allowed, 0xC4F01, 0xD4F01), np.zeros(3500), np.arange(3500))
        with pytest.raises(ForbiddenError):
            device.publish("000D:3E01", 1)
        assert device.publish("000C:3E01", 2).y == 2
    [failure] = raised.value.failures
    assert isinstance(failure.cause, ForbiddenError)
    assert failure.rows.tolist() == np.flatnonzero(~is_allowed).tolist()
    assert raised.value.stored == is_allowed.sum()
    assert read_points(client, "000C:4F01")[0] == np.flatnonzero(is_allowed).tolist()


def test_points_with_their_own_x_are_sent_again_in_order(client, proxied_client, proxy):
    proxy.byte_limits = [600, 500, 900]
    x = np.arange(100_000) % 5000
    assert proxied_client.publish_arrays("000C:4B01", np.arange(100_000), x) == 100_000
    assert proxy.connection_count == 4
    assert read_points(client, "000C:4B01") == (list(range(5000)), list(range(95_000, 100_000)))


def test_an_unacked_point_with_server_time_is_reported_and_not_sent_again(client, proxied_client, proxy):
    proxied_client.publish("000C:3B01", 1)
    proxy.drops_next_response = True
    with pytest.raises(OutcomeUnknownError):
        proxied_client.publish("000C:3B01", 2)
    proxied_client.publish("000C:3B01", 3)
    assert read_points(client, "000C:3B01")[1] == [1, 2, 3]


def test_bulk_with_server_time_accounts_for_every_point(client, proxied_client, proxy):
    proxy.byte_limits = [600]
    with pytest.raises(PublishError) as raised:
        proxied_client.publish_arrays("000C:3B01", np.arange(300_000))
    [failure] = raised.value.failures
    assert isinstance(failure.cause, OutcomeUnknownError)
    values = read_points(client, "000C:3B01")[1]
    assert len(values) == len(set(values))
    assert set(range(300_000)) - set(values) <= set(failure.rows.tolist())
    assert raised.value.stored == 300_000 - len(failure.rows) > 0


def test_a_publish_gives_up_on_a_server_that_stays_away(domain, proxy):
    with Client(proxy.url, domain.name, domain.key, retry_seconds=0.3) as client:
        client.publish("000C:4F01", 1)
        proxy.is_down = proxy.drops_next_response = True
        with pytest.raises(OutcomeUnknownError):
            client.publish("000C:4F01", 2)
        with pytest.raises(PublishError) as raised:
            client.publish_arrays("000C:4F01", np.zeros(10**6), np.arange(10**6))
        [failure] = raised.value.failures
        assert (raised.value.stored, type(failure.cause), len(failure.rows)) == (0, UnreachableError, 10**6)
        proxy.is_down = False
        assert client.publish_arrays("000C:4F01", [3], [3]) == 1


def test_a_wrong_url_or_key_fails_at_once(domain):
    with Client(f"http://127.0.0.1:{find_free_port()}", key="k") as client:
        for call in (lambda: client.publish("000C:3E01", 1), lambda: client.subscribe("000C"), client.info):
            with pytest.raises(UnreachableError, match="Cannot reach"):
                call()
    with Client(domain.url, domain.name, "wrong") as client:
        for call in (lambda: client.publish("000C:3E01", 1), lambda: client.subscribe("000C"), client.info):
            with pytest.raises(UnauthorizedError):
                call()


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(8) as threads:
        points = list(threads.map(lambda y: client.publish("000C:3B01", y), range(200)))
    assert [point.y for point in points] == list(range(200))


def test_tasks_each_get_their_own_ack_though_one_is_cancelled(domain):
    async def publish():
        async with AsyncClient(domain.url, domain.name, domain.key) as client:
            tasks = [asyncio.create_task(client.publish("000C:3B01", y)) for y in range(500)]
            await tasks[0]
            tasks.pop().cancel()
            return await asyncio.gather(*tasks, client.publish("000C:3B01", -1))

    assert [point.y for point in asyncio.run(publish())] == [*range(499), -1]
