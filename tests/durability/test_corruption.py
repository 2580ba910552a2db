"""Bits flipped in stored blobs give an error that names the range, and never a wrong value."""

import random
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from metric_broker.cli.main import app
from metric_broker.client.codec import Request, decode_message, encode_message
from metric_broker.model.ops import SINCE_LATEST, OpType, ServerOp
from metric_broker.store.blocks.series_index import Page
from tests.durability.traffic import Publisher, format_message_time, open_socket
from tests.support.queries import seal
from tests.support.server import wait_until

ADDRESS, OTHER = "0001:4F00", "0001:4F01"
COUNT = 18_000
"""Three chunks."""
CORRUPT = slice(6144, 12_288)


def execute_sql(server, sql, *parameters):
    with closing(sqlite3.connect(server.data / "broker.db", timeout=30)) as connection, connection:
        return connection.execute(sql, parameters).fetchall()


def corrupt_bit(domain, table, column, row_index, seed=0):
    """Flip one bit of the Domain's row at `row_index`. Doing it again repairs it."""
    domain_filter = "domain = (SELECT id FROM domains WHERE name = ?)"
    order = {"chunks": "address, last_x", "blocks": "id", "journal": "seq, position", "audit": "last_time"}[table]
    sql = f"SELECT rowid, {column} FROM {table} WHERE {domain_filter} ORDER BY {order} LIMIT 1 OFFSET ?"
    ((row, blob),) = execute_sql(domain.server, sql, domain.name, row_index)
    changed, bit = bytearray(blob), random.Random(seed).randrange(8 * len(blob))
    changed[bit // 8] ^= 1 << bit % 8
    execute_sql(domain.server, f"UPDATE {table} SET {column} = ? WHERE rowid = ?", changed, row)


def run_verify(domain, *options):
    """Return what `verify` reports about this Domain."""
    result = CliRunner().invoke(app, ["verify", *domain.server.location, *options])
    assert (result.exit_code == 0) == ("No corruption found" in result.stdout), result.output
    return [line for line in result.stdout.splitlines() if line.startswith(f"Domain {domain.name}: ")]


@pytest.fixture
def points(domain):
    """Sealed in two series."""
    xs, ys = list(map(format_message_time, range(COUNT))), [number / 8 for number in range(COUNT)]
    domain.publish(ADDRESS, xs, ys)
    domain.publish(OTHER, xs[:10], ys[:10])
    seal(domain)
    return list(zip(xs, ys, strict=True))


def assert_names_the_chunk(text):
    first, last = format_message_time(CORRUPT.start), format_message_time(CORRUPT.stop - 1)
    assert f"{ADDRESS} from {first} up to and including {last}" in text


def assert_only_the_chunk_is_unreadable(domain, points):
    response = domain.http.post(
        "/metric/query/raw", json={"groups": ["0001"], "until": format_message_time(CORRUPT.stop)}
    )
    assert response.status_code == 503
    assert_names_the_chunk(response.json()["message"])
    assert domain.read_points(ADDRESS, until=format_message_time(CORRUPT.start)) == points[: CORRUPT.start]
    assert domain.read_points(ADDRESS, **{"from": format_message_time(CORRUPT.stop)}) == points[CORRUPT.stop :]
    assert domain.read_points(OTHER) == points[:10]


def test_any_flipped_bit_in_a_chunk_is_named_and_the_rest_stays_readable(domain, points):
    for seed in range(8):
        column = ("data", "summary")[seed % 2]
        corrupt_bit(domain, "chunks", column, 1, seed)
        assert_only_the_chunk_is_unreadable(domain, points)
        corrupt_bit(domain, "chunks", column, 1, seed)
    assert domain.read_points(ADDRESS) == points


def test_writing_goes_on_after_corruption_and_a_purge_clears_it(domain, points):
    corrupt_bit(domain, "chunks", "data", 1)
    (message,) = run_verify(domain)
    assert_names_the_chunk(message)

    points.append((format_message_time(COUNT), 1.0))
    domain.publish(ADDRESS, [format_message_time(CORRUPT.start + 1), format_message_time(COUNT)], [-1, 1])
    seal(domain)
    assert_only_the_chunk_is_unreadable(domain, points)
    (message,) = run_verify(domain)
    assert_names_the_chunk(message)

    span = {"from": format_message_time(CORRUPT.start), "until": format_message_time(CORRUPT.stop)}
    domain.call("POST", "/metric/purge", {"target": ADDRESS, **span})
    domain.publish(ADDRESS, *zip(*points[CORRUPT], strict=True))
    assert domain.read_points(ADDRESS) == points
    assert run_verify(domain) == []


def test_a_series_whose_only_block_was_quarantined_is_an_error_and_not_empty(domain):
    domain.publish(ADDRESS, list(map(format_message_time, range(10))), [1] * 10)
    seal(domain)
    corrupt_bit(domain, "blocks", "data", 0)
    domain.call("POST", "/metric/purge", {"target": ADDRESS, "until": format_message_time(2)})
    response = domain.http.post("/metric/query/raw", json={"groups": ["0001"]})
    assert response.status_code == 503 and ADDRESS in response.text


def test_a_corrupt_block_is_named_until_its_loss_is_accepted(domain):
    for number in range(3):
        for address in (ADDRESS, OTHER):
            domain.publish(address, [format_message_time(number)], [number])
        seal(domain)
    description = f"{ADDRESS} to {OTHER} from {format_message_time(1)} up to and including {format_message_time(1)}"
    for seed in range(8):
        corrupt_bit(domain, "blocks", "data", 1, seed)
        response = domain.http.post("/metric/query/raw", json={"groups": ["0001"]})
        assert response.status_code == 503 and description in response.text
        assert domain.read_points(OTHER, **{"from": format_message_time(2)}) == [(format_message_time(2), 2)]
        corrupt_bit(domain, "blocks", "data", 1, seed)
    corrupt_bit(domain, "blocks", "data", 1)
    (message,) = run_verify(domain)
    assert description in message

    assert run_verify(domain, "--accept-loss") == []
    assert [y for _, y in domain.read_points(ADDRESS)] == [0, 2]
    wait_until(lambda: [series["count"] for series in domain.call("GET", "/metric/series")["series"]] == [2, 2])
    assert run_verify(domain) == []


def test_verify_names_a_corrupt_audit_row_and_a_wrong_latest_point(domain):
    domain.publish(ADDRESS, [format_message_time(0)], [1])
    seal(domain)
    corrupt_bit(domain, "audit", "data", 0)
    domain_filter = "WHERE domain = (SELECT id FROM domains WHERE name = ?)"
    page = Page.decode(execute_sql(domain.server, f"SELECT data FROM series_pages {domain_filter}", domain.name)[0][0])
    page.rows["last_y"] += 1
    execute_sql(domain.server, f"UPDATE series_pages SET data = ? {domain_filter}", page.encode(), domain.name)
    response = domain.http.get("/metric/audit")
    assert response.status_code == 503 and "audit entries of Group 0001" in response.text
    index_message, audit_message = run_verify(domain)
    assert ADDRESS in index_message and "audit entries of Group 0001" in audit_message


def test_a_corrupt_journal_record_is_named_and_no_other_is_lost(server, domain):
    publisher, seqs = Publisher(1), []
    for _ in range(5):
        assert publisher.publish(domain)
        seqs.append(int(domain.call("GET", "/metric/info")["seq"]))
    server.kill()
    corrupt_bit(domain, "journal", "data", 2)
    server.start()
    description = f"after seq {seqs[1]} up to seq {seqs[2]}"
    assert description in run_verify(domain)[0] and description in server.log.read_text()

    for cursor, closing_op in ((seqs[1], ServerOp.REPLAY_LOST), (seqs[2], ServerOp.REPLAY_DONE)):
        with open_socket(domain) as socket:
            socket.send(encode_message([Request(OpType.SUB, 1, 0x4B7F, since=cursor)]))
            assert decode_message(socket.recv(20))[0].op == closing_op

    assert publisher.publish(domain)
    seal(domain)
    assert publisher.read_stored(domain, 3) == {3, 4, 5}
    run_verify(domain, "--accept-loss")
    wait_until(lambda: domain.http.post("/metric/query/raw", json={"groups": publisher.groups}).is_success)
    assert publisher.read_stored(domain) == {0, 1, 3, 4, 5}


def test_a_value_that_a_lost_record_replaced_does_not_show_again(server, domain):
    lost_address = "0001:4F80"
    domain.publish(ADDRESS, [format_message_time(0), format_message_time(1)], [1, 2])
    domain.publish("0002:4F00", [format_message_time(1)], [3])
    replacing = [
        {"address": address, "x": format_message_time(1), "y": 9} for address in (ADDRESS, lost_address, "0001:4FFF")
    ]
    domain.call("POST", "/metric/data", {"measurements": replacing})
    server.kill()
    corrupt_bit(domain, "journal", "data", 2)

    for _ in ("from the journal", "once sealed"):
        server.start()
        for path, body in (
            ("raw", {}),
            ("raw", {"tags": [lost_address[5:]]}),
            ("at", {"x": format_message_time(1)}),
            ("aggregate", {"from": format_message_time(0), "until": format_message_time(9), "functions": ["sum"]}),
        ):
            response = domain.http.post(f"/metric/query/{path}", json={"groups": ["0001"], **body})
            assert (
                response.status_code == 503 and f"{ADDRESS} to 0001:4FFF from {format_message_time(1)}" in response.text
            )
        instant_query = {"query": f'{{address="{ADDRESS}"}}', "time": 2}
        response = domain.http.get("/metric/prometheus/api/v1/query", params=instant_query)
        assert response.status_code == 503 and "corrupt" in response.text
        for tag in (0x4F00, 0x4F80):
            assert domain.http.get("/metric/snapshot", params={"tags": f"{tag:04X}"}).status_code == 503
            with open_socket(domain) as socket:
                socket.send(encode_message([Request(OpType.SUB, 1, tag, since=SINCE_LATEST)]))
                assert decode_message(socket.recv(20))[0].op == ServerOp.REPLAY_LOST
        assert domain.read_points(ADDRESS, until=format_message_time(1)) == [(format_message_time(0), 1)]
        assert domain.read_points("0002:4F00") == [(format_message_time(1), 3)]
        seal(domain)
        server.kill()

    server.start()
    domain.call("POST", "/metric/purge", {"target": "0001", "from": format_message_time(1)})
    assert domain.read_points(ADDRESS) == [(format_message_time(0), 1)]


def test_a_torn_last_commit_keeps_all_before_it(own_server, own_domain):
    """As after a power cut in the middle of a write. That commit's fsync never returned, so it had no ack."""
    publisher, wal = Publisher(1, sizes=[999]), own_server.data / "broker.db-wal"
    assert publisher.publish(own_domain, 4)
    valid_size = wal.stat().st_size
    assert publisher.publish(own_domain)
    own_server.kill()
    wal.write_bytes(wal.read_bytes()[: valid_size + 12_345])
    own_server.start()
    assert publisher.publish(own_domain)
    assert publisher.read_stored(own_domain) == {0, 1, 2, 3, 5}
