"""The README's run on real input, in both browsers."""

import struct

from playwright.sync_api import expect

from tests.support.processes import ForkedCommand
from tests.support.requirements import require_sample_data
from tests.web.firefox import open_firefox
from tests.web.helpers import format_time_ago


def test_imported_temperatures_are_charted_in_chromium_and_watched_live_in_firefox(
    page, domain, open_console, tmp_path
):
    path = require_sample_data() / "nab" / "machine_temperature_system_failure.csv"
    connection = ["--url", domain.url, "--domain", domain.name, "--key", domain.key]
    # The file has one hour twice, with different values.
    arguments = ["import", str(path), "--group", "0010", "--replace", *connection]
    assert ForkedCommand(arguments, tmp_path / "stdout", tmp_path / "stderr").wait() == 0, (
        tmp_path / "stderr"
    ).read_text()
    [series] = domain.call("GET", "/metric/series")["series"]
    values = [float(line.split(",")[1]) for line in path.read_text().splitlines()[1:]]

    open_console(domain, "data")
    expect(page.locator(".legend")).to_have_text("machine_temperature_system_failure96.9039")
    assert (
        page.locator(".line-plot canvas").get_attribute("aria-label").endswith(f"from {min(values)} to {max(values)}")
    )

    with open_firefox(tmp_path / "profile") as firefox:
        firefox.navigate(f"{domain.url}/me/metric/live#domain={domain.name}&token={domain.key}")
        firefox.wait_for_text(".status", "Connected")
        firefox.wait_for_text(".latest tbody", "96.9039")
        domain.publish(series["address"], [format_time_ago(seconds=1)], [71.25])
        # The page also polls over REST, so only the frame log shows that the socket delivered the point.
        firefox.wait_for_text(".frame-list", struct.pack("<d", 71.25).hex(" ").upper())
        firefox.wait_for_text(".latest tbody", "71.25")
        firefox.wait_for_text(".legend", "machine_temperature_system_failure71.25")
        assert firefox.errors == []
