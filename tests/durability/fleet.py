"""MQTT devices, a rollup, a threshold alert and a forward, which run beside another load, and plain models of them."""

from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import groupby, zip_longest
from threading import Thread

from metric_broker.model.times import SECOND, parse_time
from tests.forwarding import harness as forwarding
from tests.support import mqtt, mqtt_sessions
from tests.support.mqtt import FOREVER, MqttTestClient
from tests.support.receivers import WebhookReceiver
from tests.support.server import Server, wait_until

_SPIKE_PERIOD = 25
_TIMEOUT_SECONDS = 120
_RULES = {
    "rollup": {
        "kind": "record",
        "expr": "sum_over_time(device[1s])",
        "every": "1s",
        "metric": "device:sum",
        "groups": [["0180", "01FF"]],
    },
    "spike": {"expr": 'device{qos="2"} < 0', "notify": ["ops"]},
}


def _compute_value(number):
    """A value identifies its message. A negative one is a spike, which fires the alert."""
    return number if number % _SPIKE_PERIOD else -number


def _compute_rollup(points):
    sums = Counter()
    for x, y in points:
        sums[-(-parse_time(x) // SECOND) * SECOND] += y
    return sorted(sums.items())


def _compute_transitions(values):
    """Return the state and the value of each transition."""
    changes = [(is_spike, next(run)) for is_spike, run in groupby(values, lambda value: value < 0)]
    return [("firing" if is_spike else "resolved", value) for is_spike, value in changes[1:]]


def _assert_equal(actual, expected, subject):
    for index, (actual_item, expected_item) in enumerate(zip_longest(actual, expected)):
        assert actual_item == expected_item, f"{subject}: item {index} is {actual_item}, and not {expected_item}"


def _wait_until_equal(read_actual, expected, subject):
    with suppress(AssertionError):
        wait_until(lambda: read_actual() == expected, timeout=30)
    _assert_equal(read_actual(), expected, subject)


def _start_client(client):
    """The thread is a daemon, because after a failure the client would reconnect for ever."""
    result = Future()

    def run_client():
        try:
            result.set_result(client.run())
        except Exception as error:
            result.set_exception(error)

    Thread(target=run_client, daemon=True).start()
    return result


class Fleet:
    def __init__(self, site, centre, webhook, interval_seconds):
        self.site, self.centre, self._webhook = site, centre, webhook
        self._publishers = [mqtt_sessions.Publisher(qos, [site], _compute_value, interval_seconds) for qos in (1, 2)]
        self._subscriber = mqtt_sessions.Subscriber([site])
        self._client_results = []

    def start(self):
        added = self.site.server.run_command("channel", "add", "ops", self._webhook.url)
        assert added.returncode == 0, added.stderr
        wait_until(lambda: self.site.call("GET", "/metric/channels")["channels"])
        for name, rule in _RULES.items():
            self.site.call("PUT", f"/metric/rules/{name}", rule)
        mqtt.create_mapping(self.site, "device", "qos/{qos}", groups=[["0100", "017F"]])
        forwarding.start_forward(self.site, self.centre, groups="0000-FFFF")
        for client in (self._subscriber, *self._publishers):
            with MqttTestClient(self.site, client.name, expiry=FOREVER) as session:
                session.subscribe("qos/#" if client is self._subscriber else "unused", options=2)
            self._client_results.append(_start_client(client))

    def stop_publishers(self):
        for publisher in self._publishers:
            publisher.stop_requested.set()

    def _read_progress(self):
        for result in self._client_results:
            assert not result.done(), f"an MQTT client has stopped: {result.exception()!r}"
        return {
            "the subscriber": len(self._subscriber.numbers_by_topic["qos/2"]),
            "the webhook": len(self._webhook.notifications),
            "the centre": int(self.centre.call("GET", "/metric/info")["seq"]),
        }

    def wait_for_progress(self):
        """Return once the subscriber, the webhook and the centre have each received something new."""
        for name, before in self._read_progress().items():
            with suppress(AssertionError):
                wait_until(lambda name=name, before=before: self._read_progress()[name] > before, _TIMEOUT_SECONDS)
            assert self._read_progress()[name] > before, f"{name} has received nothing for {_TIMEOUT_SECONDS} s"

    def check_results(self, stored_numbers):
        """Stop the devices, and return counts. `stored_numbers` has the site's messages of each WebSocket publisher."""
        self.stop_publishers()
        for result in self._client_results[1:]:
            result.result(_TIMEOUT_SECONDS)
        with MqttTestClient(self.site) as client:
            client.publish("qos/end", "0")
        self._client_results[0].result(_TIMEOUT_SECONDS)
        counts = self._check_messages() + self._check_rollup() + self._check_alert()
        counts += self._check_centre(stored_numbers)
        for server in (self.site.server, self.centre.server):
            assert "Traceback" not in server.log.read_text(), server.log.read_text()
        return counts

    def _list_values(self, publisher):
        return list(map(_compute_value, range(1, publisher.sent_count + 1)))

    def _check_messages(self):
        recorded, counts = mqtt.read_values(self.site), Counter()
        for publisher in self._publishers:
            qos, expected = publisher.qos, self._list_values(publisher)
            stored, received = recorded[f'device{{qos="{qos}"}}'], self._subscriber.numbers_by_topic[f"qos/{qos}"]
            for subject, values in (("recorded", stored), ("received", received)):
                _assert_equal(values if qos == 2 else dict.fromkeys(values), expected, f"{subject} at QoS {qos}")
            counts["MQTT messages"] += len(expected)
            counts["MQTT messages recorded again at QoS 1"] += len(stored) - len(expected)
        return counts

    def _check_rollup(self):
        inputs, counts = mqtt.read_series(self.site), Counter()
        for qos in (1, 2, "end"):
            expected = _compute_rollup(inputs[f'device{{qos="{qos}"}}'])

            def read_steps(name=f'device:sum{{qos="{qos}"}}'):
                return [(parse_time(x), y) for x, y in mqtt.read_series(self.site).get(name, [])]

            _wait_until_equal(read_steps, expected, f"the rollup of qos/{qos}")
            counts["rollup steps"] += len(expected)
        return counts

    def _read_history(self):
        """Return the state, the value and the time of each transition, oldest first."""
        transitions, parameters = [], {"rule": "spike", "limit": 1000}
        while True:
            response = self.site.call("GET", "/metric/alerts/history", **parameters)
            transitions += [(entry["state"], float(entry["value"]), entry["at"]) for entry in response["transitions"]]
            if response["next"] is None:
                return transitions[::-1]
            parameters["page"] = response["next"]

    def _check_alert(self):
        expected = _compute_transitions(self._list_values(self._publishers[1]))
        _wait_until_equal(lambda: [entry[:2] for entry in self._read_history()], expected, "the alert history")
        wait_until(lambda: not self.site.call("GET", "/metric/channels")["channels"][0]["pending"], _TIMEOUT_SECONDS)
        alerts = [alert for notification in self._webhook.notifications for alert in notification["alerts"]]
        # A notification is repeated if the server was killed before it stored the delivery.
        notified = [key for key, _ in groupby((one["status"], float(one["annotations"]["value"])) for one in alerts)]
        notified_set = set(notified)
        _assert_equal(notified, [entry for entry in expected if entry in notified_set], "the notifications' order")
        for _, entries in groupby(self._read_history(), lambda entry: entry[2]):
            check = [entry[:2] for entry in entries]
            assert {check[0], check[-1]} <= notified_set, f"the first or last transition of {check} was not notified"
        return Counter({"alert transitions": len(expected), "notifications": len(alerts)})

    def _check_centre(self, stored_numbers):
        """Groups with purges or a cap are forwarded too. They are not compared, as deletions are not forwarded."""
        self.site.publish("FFFF:4B00", ["2026-01-01T00:00:00Z"], ["1"])
        wait_until(lambda: self.centre.read_points("FFFF:4B00"), _TIMEOUT_SECONDS)
        wait_until(lambda: not forwarding.get_status(self.site)["lag_seconds"], _TIMEOUT_SECONDS)
        forwarding.wait_until_equal(self.site, self.centre)
        point_count = sum(map(len, mqtt.read_series(self.centre).values()))
        for publisher, numbers in stored_numbers.items():
            assert publisher.check_stored(self.centre) == numbers, "the centre's messages differ from the site's"
            point_count += publisher.count_points(numbers)
        return Counter({"points compared at the centre": point_count})


@contextmanager
def run_fleet(server, interval_seconds):
    """Run a fleet on `server`, with a second server as its centre. Each device publishes every `interval_seconds`."""
    with Server(server.data.with_name("centre"), "--replay-mb", "1") as centre, WebhookReceiver() as webhook:
        fleet = Fleet(server.open_default_domain(), centre.open_default_domain(), webhook, interval_seconds)
        try:
            fleet.start()
            yield fleet
        finally:
            fleet.stop_publishers()
