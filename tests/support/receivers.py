"""Receivers of notifications, which listen on loopback."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.support.server import find_free_port

SECRET = "s3cr3t-token"


class WebhookReceiver:
    """Responds with `status`. Once `is_responding` is cleared, requests hang until it is set."""

    def __init__(self):
        self.notifications, self.status, self.request_count = [], 200, 0
        self.is_responding = threading.Event()
        self.is_responding.set()
        self._port = find_free_port()
        self.url = f"http://127.0.0.1:{self._port}/hook/{SECRET}"
        self._server = None

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(size := int(self.headers["Content-Length"]))
                if len(data) < size:  # the sender was killed
                    return
                body = json.loads(data)
                receiver.request_count += 1
                if not receiver.is_responding.is_set():
                    receiver.is_responding.wait()
                    return
                status = receiver.status
                if status == 200:
                    receiver.notifications.append(body)
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self._port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self):
        self.is_responding.set()
        self._server.shutdown()
        self._server.server_close()

    def list_statuses(self):
        return [notification["status"] for notification in self.notifications]

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class MailReceiver:
    def __init__(self):
        self.messages, port = [], find_free_port()
        self.url = f"mailto://127.0.0.1:{port}?smtp=127.0.0.1&from=broker@plant.invalid&to=ops@plant.invalid"
        self._controller = Controller(self, hostname="127.0.0.1", port=port, server_hostname="localhost")

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *_):
        self._controller.stop()
