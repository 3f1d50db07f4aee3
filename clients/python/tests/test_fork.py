import os
import subprocess
import threading
import unittest
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from answers import body

from snapsync import Client


class OneVersion(BaseHTTPRequestHandler):
    """Sends a first version, and then holds each request until the client hangs up."""

    def do_GET(self):
        if "since=" in self.path:
            with suppress(OSError):
                self.rfile.read()
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body(1, 1, {"a": {}}, full=True))

    def log_message(self, *arguments):
        pass


class ForkTest(unittest.TestCase):
    def test_a_subprocess_with_a_preexec_fn_starts_no_thread(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), OneVersion)
        threading.Thread(target=server.serve_forever).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)

        def print_thread_count():
            os.write(1, b"%d" % threading.active_count())

        with Client([f"http://127.0.0.1:{server.server_port}"]) as client:
            client.dataset("plans")
            output = subprocess.check_output(["true"], preexec_fn=print_thread_count)
        self.assertEqual(output, b"1")
