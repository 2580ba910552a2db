"""Serving the pages, signing in, and what holds for every page."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.server import Domain

MARKUP = '<img src=x onerror="alert(1)"><b>&amp;'


def get_nav_links(page):
    return page.get_by_role("navigation").get_by_role("link")


def create_token(domain, **fields):
    return Domain(domain.server, domain.name, domain.call("POST", "/tokens", fields)["token"])


def test_the_root_leads_to_the_console_behind_a_strict_policy(server):
    response = httpx.get(server.url, follow_redirects=True)
    assert (response.url.path, response.headers["content-type"]) == ("/me/metric/", "text/html; charset=utf-8")
    assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in response.headers["content-security-policy"]
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    assert [path for path in paths if path == "/" or path.startswith(("/me/", "/static", "/playground/metric"))] == []


@pytest.mark.parametrize(
    "path",
    ["/me/metric/groups/000C", "/static/console/main.js", "/static/console/bundle.js", "/static/console/bundle.css"],
)
def test_files_are_revalidated(server, path):
    first = httpx.get(server.url + path)
    assert (first.status_code, first.headers["cache-control"]) == (200, "no-cache")
    assert httpx.get(server.url + path, headers={"If-None-Match": first.headers["etag"]}).status_code == 304


@pytest.mark.parametrize("path", ["missing.js", "console", "%2e%2e/__init__.py", "%00"])
def test_only_the_web_directorys_files_are_served(server, path):
    assert httpx.get(f"{server.url}/static/{path}").json()["code"] == "not_found"


def test_a_key_signs_in_by_keyboard_and_signing_out_reaches_every_tab(page, domain, browser_errors):
    browser_errors.allow("status of 401")
    page.goto(domain.url)
    page.get_by_label("Domain").fill(domain.name)
    page.get_by_label("Key").fill("mbk_wrong")
    page.keyboard.press("Enter")
    error_response = httpx.get(f"{domain.url}/api/{domain.name}/me", headers={"Authorization": "Bearer mbk_wrong"})
    expect(page.get_by_role("alert")).to_have_text(error_response.json()["message"])

    page.get_by_label("Remember on this device").check()
    page.get_by_label("Key").fill(domain.key)
    page.keyboard.press("Enter")
    expect(page.get_by_text("metric-broker demo")).to_be_visible()
    other_tab = page.context.new_page()
    other_tab.goto(f"{domain.url}/me/metric/keys")
    other_tab.get_by_role("button", name="Sign out").click()
    expect(other_tab.get_by_role("heading", name="Sign in")).to_be_visible()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    for tab in (page, other_tab):
        assert domain.key not in tab.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_links_token_leaves_the_address_and_admin_work_asks_for_the_key(page, domain, open_console):
    open_console(create_token(domain), "groups")
    assert page.url == f"{domain.url}/me/metric/groups"
    expect(page.get_by_role("region", name="Defaults").get_by_role("button")).to_have_text("Sign in with the key")

    page.get_by_role("link", name="Keys").click()
    expect(page.get_by_text("Managing keys takes an admin key")).to_be_visible()
    page.get_by_role("button", name="Sign in with the key").click()
    page.get_by_label("Key", exact=True).fill(domain.key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="New key")).to_be_visible()


def test_pages_offer_only_what_the_claims_allow(page, domain, open_console):
    domain.publish("000C:4F01", ["2026-01-01T00:00:00Z"], [1.0])
    open_console(domain.with_claims({"groups": ["000C"], "flags": "S"}))
    expect(get_nav_links(page)).to_have_text(
        ["Live", "Data", "Dashboards", "Alerts", "Groups", "Discriminations", "Playground"]
    )
    expect(page.get_by_role("row", name="000C:4F01")).to_be_visible()
    expect(page.get_by_role("button", name="Publish")).to_have_count(0)
    page.goto(f"{domain.url}/me/metric/groups/000C")
    expect(page.get_by_role("row", name="000C:4F01")).to_be_visible()
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)

    open_console(domain.with_claims({"groups": ["000C"], "flags": "P", "audit_flags": "P"}))
    expect(get_nav_links(page)).to_have_text(["Live", "Audit", "Playground"])
    expect(page.get_by_role("button", name="Publish")).to_be_visible()
    expect(page.get_by_role("button", name="Subscribe")).to_have_count(0)


def test_a_revoked_key_returns_to_the_sign_in(page, domain, open_console, browser_errors):
    browser_errors.allow("status of 401|WebSocket connection")
    reader = domain.with_claims({"groups": ["000C"], "flags": "S"})
    open_console(reader)
    expect(page.get_by_text("Connected")).to_be_visible()
    domain.call("DELETE", f"/keys/{reader.call('GET', '/me')['id']}")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_visible()


def test_names_stay_text_and_every_page_fits_a_phone(page, domain, open_console):
    domain.call("PUT", "/metric/discriminations/states", {"items": {"1": MARKUP}})
    domain.call("PUT", "/metric/groups/000C", {"name": MARKUP})
    domain.call("PUT", "/metric/tags/000C:3001", {"name": MARKUP, "discrimination": "states"})
    domain.call("PUT", "/metric/tags/000C:3E01", {"name": MARKUP, "unit": MARKUP})
    named = domain.with_claims({"groups": ["000C"], "flags": "P"}, name=MARKUP)
    named.call("POST", "/metric/data", {"measurements": [{"address": f"000C:{t}", "y": 1} for t in ("3001", "3E01")]})
    domain.call("PUT", "/metric/rules/markup", {"expr": "vector(1)", "summary": MARKUP, "every": "1s"})
    tiles = [
        {"type": tile_type, "title": MARKUP, "select": "metric"}
        for tile_type in ("chart", "value", "timeline", "table")
    ]
    domain.call("PUT", "/metric/dashboards/markup", {"title": MARKUP, "tiles": tiles})
    page.set_viewport_size({"width": 375, "height": 700})
    open_console(domain)
    selectors = {
        "Live": ".legend",
        "Data": ".legend",
        "Dashboards": ".dashboard-list",
        "Alerts": "td",
        "Groups": "td",
        "Discriminations": "td",
        "Keys": "td",
        "Audit": "td",
    }
    for title, selector in selectors.items():
        get_nav_links(page).get_by_text(title).click()
        expect(page).to_have_title(f"{title} · Metric Broker")
        expect(page.locator(selector).get_by_text(MARKUP).first).to_be_visible()
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 375, title
    page.goto(f"{domain.url}/me/metric/dashboards/markup")
    expect(page.locator(".tile .name").get_by_text(MARKUP)).to_have_count(8)
    assert page.locator("main img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 375
