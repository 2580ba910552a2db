import json
import random
import re

import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from metric_broker.model import limits
from tests.support.server import Domain, Server
from tests.web.helpers import click_button

TOOLS = ("Tag", "Value", "Frame", "Live", "Guide")


def open_tool(page, name):
    page.get_by_role("link", name=name, exact=True).click()
    section = page.get_by_role("region", name=name, exact=True)
    expect(section).to_be_visible()
    return section


def open_playground(page, server, name, group=""):
    page.goto(f"{server.url}/playground/metric/{group}")
    return open_tool(page, name)


def get_textbox(container, label):
    return container.get_by_role("textbox", name=label, exact=True)


def get_meaning_cells(container):
    return container.get_by_role("table", name="Bytes explained").locator("td:last-child")


@pytest.fixture
def live(page, server, domain):
    """The Live tool, with a sandbox opened on the sign-in of a link."""
    page.goto(f"{server.url}/playground/metric/#domain={domain.name}&token={domain.key}")
    section = open_tool(page, "Live")
    click_button(section, "Open a sandbox")
    expect(section).to_contain_text("Your sandbox is Group")
    return section


def get_sandbox(page, server):
    sandbox = page.evaluate("JSON.parse(localStorage['metric-broker.sandbox'])")
    return sandbox["group"], Domain(server, sandbox["domain"], sandbox["token"])


def test_a_tag_is_built_bit_by_bit_with_no_sign_in(page, server):
    tag = open_playground(page, server, "Tag", "0064")
    address = tag.get_by_role("status", name="Address")
    expect(address).to_have_text("sns_f32 · id 10064:3E01")
    click_button(tag, "Bit 9, y width")
    expect(address).to_have_text("invalid dtype · id 10064:3C01")
    expect(tag.get_by_role("button", name="Compose a pub")).to_be_disabled()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Space")
    tag.get_by_role("radio", name="cts").check()
    get_textbox(tag, "id (0–255)").fill("255")
    expect(address).to_have_text("cts_f16 · id 2550064:4DFF")
    expect(tag).to_contain_text("64 00 FF 4D")
    get_textbox(tag, "Tag (hex)").fill("400")
    expect(tag.get_by_role("alert")).to_contain_text("4 hex digits")
    get_textbox(tag, "Tag (hex)").fill("5407")
    click_button(tag, "Compose a pub")
    expect(get_textbox(page, "Bytes")).to_have_value("01 00 02 64 00 07 54 E0 4D 2A")


def test_a_value_shows_what_the_broker_stores(page, server):
    value = open_playground(page, server, "Value")
    stored, wire = value.get_by_role("status", name="Stored value"), get_textbox(value, "Bytes, in wire order")
    for axis, name, typed, shown, in_bytes in [
        ("y", "f32", "0.1", "0.10000000149011612", "CD CC CC 3D"),
        ("y", "f16", "65519", "65504", "FF 7B"),
        ("y", "f16", "-0.0", "-0.0", "00 80"),
        ("x", "f16", "-0.0", "0", "00 00"),
        ("y", "u64", "18446744073709551615", "18446744073709551615", "FF FF FF FF FF FF FF FF"),
        ("y", "i16", "-0x2A", "-42", "D6 FF"),
        ("x", "cts", "2026-11-02T11:00:00.500+01:00", "2026-11-02T10:00:00.5Z", "00 A5 1C 12 11 32 E4 18"),
        ("x", "smin", "2026-11-02T10:00:59Z", "2026-11-02T10:00:00Z", "00 40 4F F4 10 32 E4 18"),
    ]:
        value.get_by_role("radiogroup", name=f"{axis} type").get_by_role("radio", name=name).check()
        get_textbox(value, "Value").fill(typed)
        expect(stored).to_have_text(f"stored as {name}{shown}")
        expect(wire).to_have_value(in_bytes)

    value.get_by_role("radiogroup", name="y type").get_by_role("radio", name="f16").check()
    get_textbox(value, "Value").fill("65520")
    expect(value.get_by_role("alert")).to_contain_text("±65504")
    expect(wire).to_have_value("")
    wire.fill("00 3C")
    click_button(value, "Bit 15, sign")
    expect(get_textbox(value, "Value")).to_have_value("-1")
    click_button(value, "Bit 14, exponent")
    expect(stored).to_have_text("rejected as f16-Infinity")


def test_a_frame_is_composed_and_decoded_in_all_three_forms(page, server):
    frame = open_playground(page, server, "Frame")
    get_textbox(frame, "JSON").fill('[{"op": "sub-group", "group": "000c", "ack": true}]')
    expect(get_textbox(frame, "Bytes")).to_have_value("01 00 06 0C 00")
    click_button(frame, "Add an op")
    get_textbox(frame, "y (f32)").fill("0.1")
    expect(get_textbox(frame, "Bytes")).to_have_value("02 00 06 0C 00 02 0C 00 01 3E CD CC CC 3D")
    expect(get_textbox(frame, "JSON")).to_have_value(re.compile(r'"y":0\.10000000149011612'))

    get_textbox(frame, "Bytes").fill("01 00 12 0C 00 01 3E 00 00 C0 7F 02 00")
    expect(get_meaning_cells(frame)).to_contain_text(
        ["1 op", "pub:error", "000C (12)", "sns_f32", "NaN", "bad_request"]
    )
    get_textbox(frame, "Bytes").fill("01 00 02 0C 00 01 3E 00 00")
    expect(frame).to_contain_text("The frame is too short: y needs 4 B at byte 7")
    get_textbox(frame, "JSON").fill('[{"op": "<img src=x>"}]')
    expect(frame.get_by_role("alert")).to_contain_text("<img src=x>")


def test_every_byte_of_any_frame_is_accounted_for(page, server):
    frame, generator = open_playground(page, server, "Frame"), random.Random(6)
    frames = [
        bytes([1, 0, code, 12, 0, 1, generator.randrange(0x80), *generator.randbytes(generator.randrange(28))])
        .hex(" ")
        .upper()
        for code in range(0x27)
        for _ in range(25)
    ]
    outcomes = get_textbox(frame, "Bytes").evaluate(
        """(box, frames) => frames.map((text) => {
          box.value = text;
          box.dispatchEvent(new Event('input'));
          const cells = [...box.closest('section').querySelectorAll('td.bytes')];
          return [cells.map((cell) => cell.textContent).join(' '), box.ariaInvalid];
        })""",
        frames,
    )
    assert outcomes == [[text, None] for text in frames]


@pytest.mark.parametrize("encoding", ["bytes", "json"])
def test_live_publishes_and_subscribes_for_real(page, server, live, encoding):
    group, sandbox = get_sandbox(page, server)
    assert page.url == f"{server.url}/playground/metric/{group}#live"
    live.get_by_role("radio", name=encoding).check()
    click_button(live, "Subscribe to my Group")
    get_textbox(live, "Tag").fill("4F01")
    get_textbox(live, "y (f64)").fill("21.5")
    page.keyboard.press("Enter")
    log = live.get_by_role("log")
    expect(log.locator("summary")).to_contain_text([f"meas {group}:4F01 = 21.5", "pub:ok", "pub", "sub-group:ok"])
    assert sandbox.read_points(f"{group}:4F01") == [("2026-11-02T10:00:00.5Z", 21.5)]
    log.locator("summary").first.click()
    expect(log.locator("details > div").first).to_contain_text("2026-11-02T10:00:00.5Z")

    page.reload()
    expect(live).to_contain_text(f"{limits.SANDBOX_POINTS - 1:,} points left")
    expect(live.get_by_role("table", name="Stored points")).to_contain_text(f"{group}:4F0121.5")


def test_each_invalid_frame_gets_the_close_code_or_error_on_its_button(live):
    log, seen = live.get_by_role("log"), set()
    for encoding in ("bytes", "json"):
        live.get_by_role("radio", name=encoding).check()
        for example_button in live.get_by_role("button", name="→").all():
            outcome = example_button.inner_text().split()[-1]
            click_button(live, "Clear")
            example_button.click()
            expect(log).to_contain_text(f"closed with {outcome}" if outcome.isdigit() else f"· {outcome}")
            seen.add(outcome)
    assert seen == {"1003", "1007", "1009", "forbidden", "bad_request", "unknown_op", "limit"}


def test_a_composed_frame_follows_the_sandbox_and_can_be_sent(page, server, live):
    click_button(open_tool(page, "Frame"), "Take to Live")
    click_button(live, "Send the frame")
    expect(live.get_by_role("log")).to_contain_text(f"meas {get_sandbox(page, server)[0]}:3E01 = 23.5")


def test_a_frame_taken_to_live_before_a_sandbox_is_open_gets_the_sandboxs_group(page, server, domain):
    page.goto(f"{server.url}/playground/metric/#domain={domain.name}&token={domain.key}")
    # The sandbox gets another Group, since the URL named none.
    get_textbox(open_tool(page, "Tag"), "Group (hex)").fill("FFFF")
    click_button(open_tool(page, "Frame"), "Take to Live")
    click_button(page, "Open a sandbox")
    click_button(page, "Send the frame")
    expect(page.get_by_role("log")).to_contain_text(f"meas {get_sandbox(page, server)[0]}:3E01 = 23.5")


def test_the_frame_tool_gives_the_brokers_result_for_a_json_op(page, server, domain):
    frame = open_playground(page, server, "Frame")
    ops = [
        {"op": "sub-group", "group": "000C", "ack": True},
        {"op": "sub-group", "group": "000C", "ack": "false"},
        {"op": "sub-group", "group": "000C", "ack": 1},
        {"op": "sub-group", "group": 12, "ack": True},
        {"op": "sub-group", "address": "000C:3E01", "ack": True},
        {"op": "sub-group", "group": "000C", "address": 5, "note": "ignored", "ack": True},
        {"op": "sub-group", "group": "000C", "since": 5, "ack": True},
        {"op": "sub", "group": "000C", "tag": "3E01", "ack": True},
        {"op": "sub", "address": {"group": 12, "tag": 1}, "ack": True},
        {"op": "pub", "address": "000D:3701", "y": 42, "ack": True},
        {"op": "pub", "address": "000D:3701", "y": "42", "ack": True},
        {"op": "pub", "address": "000D:3E01", "x": "2026-11-02T10:00:00Z", "y": 1, "ack": True},
        {"op": "publish", "ack": True},
    ]
    with connect(domain.build_socket_url("json"), proxy=None) as socket:
        for op in ops:
            socket.send(json.dumps([op]))
            expected_code = json.loads(socket.recv(timeout=30))[0].get("code")
            get_textbox(frame, "JSON").fill(json.dumps([op]))
            codes = [text.split(":")[0] for text in frame.get_by_role("alert").all_inner_texts() if text]
            assert codes == ([expected_code] if expected_code else []), op


def test_a_full_sandbox_says_limit_and_offers_another(page, server, live):
    group, sandbox = get_sandbox(page, server)
    sandbox.publish(f"{group}:6401", [0] * limits.SANDBOX_POINTS, [0] * limits.SANDBOX_POINTS)
    click_button(live, "Send")
    expect(live.get_by_role("log")).to_contain_text("· limit")
    click_button(live, "Get another")
    click_button(live, "Open a sandbox")
    expect(live).to_contain_text(f"{limits.SANDBOX_POINTS:,} points left")
    assert get_sandbox(page, server)[0] != group


def test_a_sandbox_takes_a_key_and_shows_the_error_of_a_wrong_one(page, server, domain, browser_errors):
    browser_errors.allow("status of 401")
    live = open_playground(page, server, "Live")
    live.get_by_label("Key or token").fill("mbk_wrong")
    click_button(live, "Open a sandbox")
    expect(live.get_by_role("alert")).to_contain_text("unknown")
    live.get_by_label("Key or token").fill(domain.key)
    click_button(live, "Open a sandbox")
    expect(live).to_contain_text("Your sandbox is Group")
    assert domain.key not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_public_playground_asks_for_no_key_and_lends_the_linked_group(page, tmp_path):
    with Server(tmp_path / "data", "--public-playground") as public:
        live = open_playground(page, public, "Live", "000c")
        click_button(live, "Open a sandbox")
        expect(live).to_contain_text("Your sandbox is Group 000C")
        expect(live).to_contain_text("Nothing yet")


def test_every_tool_fits_a_phone(page, live):
    page.set_viewport_size({"width": 360, "height": 740})
    click_button(live, "Send")
    live.locator("summary").first.click()
    for name in TOOLS:
        open_tool(page, name)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, name
