"""Helpers that fill a Domain and query it."""

import numpy as np

from metric_broker.cli.server_options import open_postgres
from metric_broker.model.times import SECOND, format_time, parse_time
from metric_broker.store.database.data_directory import DataDirectory
from tests.support.websocket import WebSocketTestClient, build_bulk_message

START = parse_time("2026-11-02T10:00:00Z")


def format_offset(seconds):
    return format_time(START + seconds * SECOND)


def build_query_body(target, start=None, **fields):
    """Return the body of a query of a Group or an address. `start` stands for `from`."""
    tags = {"tags": [target[5:]]} if ":" in target else {}
    return {"groups": [target[:4]], **tags, **({} if start is None else {"from": start}), **fields}


def query(domain, kind, target, **fields):
    return domain.call("POST", f"/metric/query/{kind}", build_query_body(target, **fields))


def expect_error(domain, method, path, body=None, status=422, code="bad_request"):
    """Return the error message of a request under `/metric` that must fail in this way."""
    response = domain.http.request(method, f"/metric{path}", json=body)
    assert (response.status_code, response.json().get("code")) == (status, code), (
        f"{path} {body}: {response.text[:300]}"
    )
    return response.json()["message"]


def seal(domain):
    """Run the sweep, which seals every point, and return the number that it deleted."""
    return domain.call("POST", "/metric/retention/run")["deleted"]


def open_database(directory, url):
    return open_postgres(url) if url else DataDirectory(directory).open_database()


def publish_noise(domain, address, count):
    """Publish incompressible `cts_f64` points a second apart from `START` on, and return their x and y."""
    x, y = START + np.arange(count) * SECOND, np.random.default_rng(count).random(count)
    group, tag = (int(part, 16) for part in address.split(":"))
    with WebSocketTestClient(domain, "bytes") as peer:
        for start in range(0, count, 1000):
            part = slice(start, start + 1000)
            peer.socket.send(build_bulk_message(group, tag, x[part], y[part], ack_last=start + 1000 >= count))
        peer.receive()
    return x, y
