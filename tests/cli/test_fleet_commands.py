"""The commands that take selectors: `latest`, `series`, `tag`, `group`, `query --expr` and `audit`."""

import time

import pytest

from tests.support.server import wait_until

SELECTOR = 'boiler_temp{site="A"}'
DAY = 86_400 * 10**9


@pytest.fixture
def addresses(client):
    """Site A reported just now, and site B three days ago."""
    sources = [{"source": f"boiler {site}", "metric": "boiler_temp", "labels": {"site": site}} for site in "AB"]
    allocated = client.allocate("000C", "cts_f64", sources)
    client.publish_arrays(allocated, [71.5, 60], [time.time_ns(), time.time_ns() - 3 * DAY])
    return allocated


def test_latest_takes_a_selector_which_survives_a_rename(run, addresses):
    assert run("latest", SELECTOR).rows[0][:4] == [addresses[0], "boiler", "A", "71.5"]
    run("tag", "set", SELECTOR, "--name", "north")
    [row] = run("latest", SELECTOR).rows
    assert (row[1:3], row[-1]) == (["north", "71.5"], SELECTOR)
    assert [row[3:5] for row in run("latest", "--silent", "10m").rows] == [["60.0", "3d"]]
    assert run("latest", SELECTOR, "--silent", "10m", "--json").json == {"series": []}
    assert run("sub", SELECTOR, "--since", "latest", "--count", "1").stdout.split()[::2] == [addresses[0], "71.5"]


def test_a_listed_selector_selects_its_series_whatever_its_characters(run, addresses):
    run("tag", "set", addresses[0], "--metric", "Kessel [°C]", "--label", 'my site=a, "b" \\ c')
    selector = run("series", "--search", "kessel").stdout.splitlines()[1].split("  ")[-1]
    assert [row[0] for row in run("query", selector).rows] == [addresses[0]]


def test_tag_set_merges_labels_and_clears_empty_values(run, client, addresses):
    assert run("tag", "set", "boiler_temp", "--unit", "°C", "--label", "line=1").stdout == "Changed 2 Tags.\n"
    run("tag", "set", addresses[0], "--unit", "", "--label", "site=", "--max-gap", "10m")
    settings = [(tag["unit"], tag["labels"], tag["max_gap"]) for tag in client.series()]
    assert settings == [(None, {"line": "1"}, "10m"), ("°C", {"line": "1", "site": "B"}, None)]
    assert "selects 2" in run("tag", "set", "boiler_temp", "--name", "one", exit_code=1).stderr
    run("tag", "set", "000D:3E01", "--name", "no points yet")
    assert client.tag("000D:3E01")["name"] == "no points yet"


def test_series_csv_is_the_file_that_tag_apply_reads(run, client, addresses, tmp_path):
    client.set_tag(addresses[1], name="=SUM(A1)")
    listing = run("series", "--csv").stdout
    assert '"\'=SUM(A1)"' in listing
    assert run("tag", "apply", "-", stdin=listing).stdout == "Changed 0 Tags.\n"
    assert run("tag", "apply", "-", stdin=listing.replace('"A"', '"C"')).stdout == "Changed 1 Tag.\n"
    path = tmp_path / "tags.csv"
    path.write_text(f"Boilers\n\nAddress;Unit;label:line\n{addresses[0].lower()};°C;2\n;;\n", "cp1252")
    run("tag", "apply", path)
    tag = client.tag(addresses[0])
    assert (tag["name"], tag["unit"], tag["labels"]) == ("boiler A", "°C", {"line": "2", "site": "C"})
    for content, cause in [("address,unti\n", "'unti'"), (f"address,unit\n{addresses[0]},K\n12,K\n", "Row 3")]:
        assert cause in run("tag", "apply", "-", stdin=content, exit_code=1).stderr
    assert client.tag(addresses[0]) == tag


def test_group_set_keeps_the_settings_that_it_is_not_passed(run, client):
    assert "for 30 days" in run("group", "set", "000C", "--retention-days", "30", "--max-points", "5").stdout
    run("group", "set", "000C", "--name", "Boiler house", "--max-points", "")
    group = client.group("000C")
    assert (group["name"], group["retention_days"], group["max_points"]) == ("Boiler house", 30, None)


def test_query_evaluates_an_expression_once_or_in_steps(run, addresses):
    assert [row[-1] for row in run("query", "--expr", "sum by (site) (boiler_temp * 2)").rows] == ["143.0"]
    result = run("query", "--expr", "max_over_time(boiler_temp[1d])", "--from", "-4d", "--every", "1d", "--json").json
    assert [(series["labels"], series["y"]) for series in result["series"]] == [({"site": "B"}, [60])]
    assert result["series"][0]["x"][0].endswith("T00:00:00Z")


def test_audit_filters_by_op(run, addresses):
    run("purge", addresses[0], "--yes")
    [entry] = wait_until(lambda: run("audit", "000C", "--op", "purge:ok", "--json").json["entries"])
    assert entry["op"] in run("audit", "--from", "-1h", "--limit", "50").stdout
