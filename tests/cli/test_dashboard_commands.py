"""The `dashboard` commands, and through them the Python client's calls."""

import json

from tests.support.cli import run_cli

DOCUMENT = json.dumps({"title": "Kessel °C", "tiles": [{"type": "alerts"}]})


def test_an_edited_copy_is_saved_unless_the_dashboard_has_changed(domain):
    run_cli(domain, "dashboard", "save", "a/b", "-", stdin=DOCUMENT)
    assert "--overwrite" in run_cli(domain, "dashboard", "save", "a/b", "-", stdin=DOCUMENT, exit_code=1).stderr
    copy = json.dumps(run_cli(domain, "dashboard", "show", "a/b").json | {"title": "Edited"})
    run_cli(domain, "dashboard", "save", "a/b", "-", stdin=copy.encode("utf-16"))
    assert "was changed" in run_cli(domain, "dashboard", "save", "a/b", "-", stdin=copy, exit_code=1).stderr
    run_cli(domain, "dashboard", "save", "clone", "-", stdin=copy)
    run_cli(domain, "dashboard", "save", "a/b", "-", "--overwrite", stdin=DOCUMENT)
    assert run_cli(domain, "dashboard", "list").rows == [["a/b", "Kessel", "°C", "yes"], ["clone", "Edited", "yes"]]
    run_cli(domain, "dashboard", "delete", "a/b")
    assert [entry["name"] for entry in run_cli(domain, "dashboard", "list", "--json").json["dashboards"]] == ["clone"]


def test_a_file_that_is_no_dashboard_is_rejected_with_its_cause(domain, tmp_path):
    for content, cause in (("{", "not valid JSON"), ("[]", "must be an object"), ('{"tile": []}', "tile")):
        (tmp_path / "file.json").write_text(content)
        assert cause in run_cli(domain, "dashboard", "save", "a", tmp_path / "file.json", exit_code=1).stderr


def test_demo_saves_a_dashboard_of_its_series_and_keeps_an_edited_one(domain):
    run_cli(domain, "demo", "--history", "1m", "--for", "0s")
    plant = domain.with_claims({"groups": ["00DE"], "flags": "S"}).call("GET", "/metric/dashboards/plant")
    assert (plant["groups"], plant["hidden_tile_count"]) == (["00DE"], 0)
    run_cli(domain, "dashboard", "save", "plant", "-", "--overwrite", stdin=DOCUMENT)
    run_cli(domain, "demo", "--history", "0s", "--for", "0s")
    assert domain.call("GET", "/metric/dashboards/plant")["title"] == "Kessel °C"
