"""`/docs` and the OpenAPI document behind it."""

import re

import httpx
import schemathesis
from playwright.sync_api import expect


def test_the_openapi_document_is_valid_and_every_reference_resolves(server):
    response = httpx.get(f"{server.url}/openapi.json")
    document = response.json()
    schemathesis.openapi.from_dict(document).validate()
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) <= set(document["components"]["schemas"])
    for path, operations in document["paths"].items():
        for operation in operations.values():
            in_path = {parameter["name"] for parameter in operation.get("parameters", []) if parameter["in"] == "path"}
            assert in_path == set(re.findall(r"{(\w+)}", path))


def test_a_query_can_be_tried_from_the_page_with_no_internet(page, server):
    domain = server.open_default_domain()
    domain.publish("000C:4F01", ["2026-11-02T10:00:00Z"], [23.5])
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{server.url}/docs")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".modal-ux input").fill(domain.key)
    page.locator(".modal-ux button.authorize").click()
    page.locator(".modal-ux button.btn-done").click()
    route = page.locator("#operations-Queries-query_raw")
    route.locator(".opblock-summary-control").click()
    route.get_by_role("button", name="Try it out").click()
    route.get_by_placeholder("domain").fill("default")
    route.get_by_role("button", name="Execute").click()
    expect(route.locator(".live-responses-table")).to_contain_text("23.5")
    assert [url for url in requested if not url.startswith((server.url, "data:"))] == []
