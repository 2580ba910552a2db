"""Locators and actions that several pages' tests share."""

from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect

OUTAGE_ERRORS = "ERR_CONNECTION|ERR_EMPTY_RESPONSE|ERR_FAILED|ERR_SOCKET|WebSocket connection"


def click_button(container, name):
    container.get_by_role("button", name=name, exact=True).last.click()


def get_view(page):
    return {name: value for name, [value] in parse_qs(urlsplit(page.url).query).items()}


def format_time_ago(**duration):
    return (datetime.now(UTC) - timedelta(**duration)).strftime("%Y-%m-%dT%H:%M:%SZ")


def expect_plot(container, description):
    """A line plot's accessible name summarizes what it draws, as in `boiler: 4 points from 10 to 40`."""
    expect(container.locator(".line-plot canvas")).to_have_accessible_name(description)


def expect_rows(page, *rows):
    cells = page.get_by_role("table", name="Values").get_by_role("cell")
    expect(cells).to_have_text([cell for row in rows for cell in row])


def hold_requests(page, url_pattern):
    """Return a list that receives each matching request's route, which stays pending until it is continued."""
    routes = []
    page.route(url_pattern, lambda route: routes.append(route))
    return routes


def write_lines(domain, *lines, group="0100"):
    """Write line protocol, whose tags become labels. Times are in seconds."""
    parameters = {"bucket": group, "precision": "s"}
    response = domain.http.post(f"{domain.url}/api/v2/write", params=parameters, content="\n".join(lines))
    assert response.status_code == 204, response.text
