"""The MQTT page."""

from playwright.sync_api import expect

from tests.support.mqtt import MqttServer, MqttTestClient
from tests.web.helpers import click_button


def test_a_topic_of_the_live_tree_is_recorded_with_one_click(page, tmp_path, open_console):
    with MqttServer(tmp_path / "data") as server:
        admin = server.open_default_domain()
        admin.publish("0100:4F00", ["2026-01-01T00:00:00Z"], [1])
        device_key = admin.with_claims({"topics": ["tele/#"], "flags": "PS"}, name="plugs")
        with MqttTestClient(device_key, "plug-1") as device:
            device.subscribe("tele/plug1/cmd")
            device.publish("tele/plug1/SENSOR", '{"Power": 12}')
            device.publish("tele/plug2/SENSOR", "<b>on</b>")
            open_console(admin, "mqtt")
            topics, devices = page.get_by_role("table", name="Topics"), page.get_by_role("table", name="Devices")
            expect(topics.locator(".topic")).to_have_text(["tele 2 topics", "plug1/SENSOR", "plug2/SENSOR"])
            expect(topics.locator(".payload")).to_have_text(['{"Power": 12}', "<b>on</b>"])
            expect(devices.get_by_role("cell")).to_contain_text(["plug-1", "connected", "plugs", "tele/plug1/cmd"])

            click_button(page, "Record tele/plug1/SENSOR")
            expect(page.get_by_text("is recorded in Group 0101 as tele_plug1_SENSOR")).to_be_visible()
            device.publish("tele/plug1/SENSOR", '{"Power": 34}')
            expect(topics.get_by_role("row", name="plug1")).to_contain_text(['{"Power": 34}'])
            expect(topics.locator(".badge.ok")).to_have_count(1)
            [series] = admin.call("GET", "/metric/snapshot", groups="0101")["series"]
            assert (series["metric"], series["y"]) == ("tele_plug1_SENSOR_Power", [34])

            click_button(page, "Edit tele_plug1_SENSOR")
            page.get_by_role("dialog").get_by_label("Topic").fill("tele/{device}/SENSOR")
            click_button(page, "Save")
            expect(topics.locator(".badge.ok")).to_have_count(2)
            click_button(page, "Delete tele_plug1_SENSOR")
            click_button(page, "Delete")
            expect(page.get_by_text("Nothing is recorded")).to_be_visible()
            click_button(page, "Topics under tele")
            expect(topics.locator(".topic")).to_have_count(1)

            open_console(device_key)
            expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["MQTT", "Playground"])
            expect(topics.locator(".payload")).to_have_count(2)
            expect(page.get_by_role("button", name="Record")).to_have_count(0)
        page.goto("about:blank")
