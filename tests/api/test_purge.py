"""A purge removes exactly what it names, permanently."""

from contextlib import closing

from tests.support.queries import expect_error, format_offset, open_database, publish_noise, query, seal
from tests.support.server import wait_until

LINE, OTHER, PROFILE, OTHER_GROUP = "000C:4F01", "000C:4F02", "000C:6F01", "000D:4F01"


def purge(domain, target, start=None, **fields):
    bounds = fields if start is None else {"from": start, **fields}
    return domain.call("POST", "/metric/purge", {"target": target, **bounds})["deleted"]


def read_all_y(domain):
    response = domain.call("POST", "/metric/query/raw", {"groups": [["0000", "FFFF"]]})
    return {series["address"]: series["y"] for series in response["series"]}


def publish_samples(domain):
    """Each series has the y 0 to 3 at the x 0 to 3, of which half are sealed and one was published twice."""
    for ys in ([0, 2], [1, 2, 3]):
        seal(domain)
        for address in (LINE, OTHER, PROFILE, OTHER_GROUP):
            domain.publish(address, ys if address == PROFILE else map(format_offset, ys), ys)
    return read_all_y(domain)


def test_a_purge_includes_from_and_excludes_until(domain):
    original = publish_samples(domain)
    assert purge(domain, LINE, format_offset(1), until=format_offset(1)) == 0
    assert purge(domain, LINE.lower(), format_offset(1), until=format_offset(3)) == 2
    assert read_all_y(domain) == {**original, LINE: [0, 3]}
    assert purge(domain, "000C", format_offset(3)) == 2
    assert read_all_y(domain) == {**original, LINE: [0], OTHER: [0, 1, 2]}
    assert [series["y"] for series in domain.call("GET", "/metric/snapshot")["series"]] == [[0], [2], [3], [3]]
    assert [series["count"] for series in domain.call("GET", "/metric/series")["series"]] == [1, 3, 4, 4]


def test_a_purge_that_matches_more_than_max_deleted_deletes_nothing(domain):
    original = publish_samples(domain)
    message = expect_error(domain, "POST", "/purge", {"target": LINE, "max_deleted": 3}, 409, "conflict")
    assert "matches 4 points" in message and "max_deleted (3)" in message
    for invalid in (None, -1, 1.5):
        assert "max_deleted" in expect_error(domain, "POST", "/purge", {"target": LINE, "max_deleted": invalid})
    assert read_all_y(domain) == original
    assert purge(domain, LINE, format_offset(1), max_deleted=3) == 3
    assert read_all_y(domain) == {**original, LINE: [0]}


def test_times_purge_only_series_in_time_and_numbers_only_the_others(domain):
    original = publish_samples(domain)
    assert (purge(domain, LINE, -1e308), purge(domain, PROFILE, "1970-01-01T00:00:00Z")) == (0, 0)
    assert purge(domain, "000C", until=1.0000000001) == 2
    assert read_all_y(domain) == {**original, PROFILE: [2, 3]}
    assert purge(domain, "000C", until=format_offset(9)) == 8
    assert read_all_y(domain) == {PROFILE: [2, 3], OTHER_GROUP: [0, 1, 2, 3]}


def test_a_purged_group_keeps_its_settings_and_lists_no_series(domain):
    publish_samples(domain)
    domain.call("PUT", f"/metric/tags/{LINE}", {"name": "boiler"})
    assert (purge(domain, "000C"), purge(domain, "000C")) == (12, 0)
    assert [series["address"] for series in domain.call("GET", "/metric/series")["series"]] == [OTHER_GROUP]
    assert query(domain, "at", "000C", x=format_offset(1))["series"] == []
    assert domain.call("GET", f"/metric/tags/{LINE}")["name"] == "boiler"


def test_an_invalid_request_is_rejected_and_deletes_nothing(domain):
    original = publish_samples(domain)
    for path, fields, expected_text in [
        ("", {"untill": format_offset(1)}, "untill"),
        ("", {"tags": ["4F01"]}, "tags"),
        ("", {"until": None}, "until"),
        ("", {"from": None}, "from"),
        ("", {"until": ""}, "until"),
        ("", {"until": False}, "until"),
        ("", {"until": "2026-11-02"}, "until"),
        ("", {"from": format_offset(2), "until": format_offset(1)}, "from"),
        ("", {"from": 0, "until": format_offset(1)}, "both"),
        *(("", {"target": target}, "target") for target in ("", "000C:", "000C-000D", "C", 12, None)),
        ("", {"target": "000C:7F01"}, "dtype"),
        (f"?until={format_offset(1)}", {}, "until"),
    ]:
        assert expected_text in expect_error(domain, "POST", f"/purge{path}", {"target": "000C", **fields})
    assert "target" in expect_error(domain, "POST", "/purge")
    unauthorized = domain.with_claims({"groups": ["000C"], "flags": "PS"}, {"groups": ["000D"], "flags": "W"})
    expect_error(unauthorized, "POST", "/purge", {"target": "000C"}, 403, "forbidden")
    assert read_all_y(domain) == original


def test_a_purged_point_never_returns_and_a_later_one_stays(own_server):
    domain = own_server.open_default_domain()
    original = publish_samples(domain)
    assert purge(domain, LINE) == 4
    domain.publish(LINE, [format_offset(2)], [20])
    own_server.kill()
    own_server.start()
    assert read_all_y(domain) == {**original, LINE: [20]}
    seal(domain)
    assert read_all_y(domain) == {**original, LINE: [20]}


def test_a_purge_and_a_sweep_give_disk_space_back(new_server):
    with new_server("--replay-mb", "0") as server:
        domain = server.open_default_domain()
        for address in (LINE, OTHER_GROUP):
            publish_noise(domain, address, 300_000)
        seal(domain)
        full = measure_used_bytes(server)
        assert full > 3_000_000
        assert purge(domain, LINE) == 300_000
        wait_until(lambda: measure_used_bytes(server) < full * 0.6)
        domain.call("PUT", "/metric/groups/000D", {"retention_days": 1, "max_points": 10})
        assert seal(domain) == 299_990
        wait_until(lambda: measure_used_bytes(server) < full * 0.1)


def measure_used_bytes(server):
    """PostgreSQL reuses its files' space on its own, so there the rows count."""
    if not server.database:
        return sum(path.stat().st_size for path in server.data.glob("broker.db*"))
    with closing(open_database(server.data, server.database)) as database:
        tables = ("chunks", "blocks", "journal")
        sql = "SELECT sum(length(data)) FROM ({}) AS blobs"
        return database.query(sql.format(" UNION ALL ".join(f"SELECT data FROM {table}" for table in tables)))[0][0]
