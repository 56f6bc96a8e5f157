"""Real server processes, on a free port of the loopback interface."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from support.processes import OWN_CONSOLE
from support.waiting import HANG_SECONDS, wait_until

MODEL = "the-model"


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self._log = process, port, log
        self.url = f"http://127.0.0.1:{port}/v1"
        self.client = self.new_client(openai.OpenAI)
        # It checks each reply against the client's own types. Those of the completions route
        # leave out nulls that OpenAI itself sends, so only the others can be held to them.
        strict = self.new_client(openai.OpenAI, _strict_response_validation=True)
        self.chat, self.responses = strict.chat, strict.responses

    def new_client(self, kind, api_key="secret", **more):
        return kind(base_url=self.url, api_key=api_key, max_retries=0, timeout=HANG_SECONDS, **more)

    def send(self, path, body=None, headers=None, method=None):
        """Start a GET, or a POST of `body`, and give the open connection."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=HANG_SECONDS)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": "Bearer secret"} if headers is None else headers
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, path, body=None, headers=None):
        """(status, text) of a request made without the official client."""
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        wanted = (f"scaffold_cpu_{name}", labels)
        return sum(s.value for f in families for s in f.samples if (s.name, s.labels) == wanted)

    def wait_until_idle(self):
        gauges = ("queued_choices", "running", "waiting", "kv_pages_in_use")
        wait_until(lambda: not any(map(self.metric, gauges)))

    def log(self):
        return self._log.read_text(encoding="utf-8")


@contextmanager
def serving(model, *options, launcher=("-m", "scaffold_cpu")):
    command = [sys.executable, *launcher, "serve", model, "--port", "0"]
    command += ["--served-model-name", MODEL, *options]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        (log := Path(folder, "log")).open("ab") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, **OWN_CONSOLE
        ) as process,
    ):
        try:
            address = re.search(r"http://127\.0\.0\.1:(\d+)/v1", process.stdout.readline())
            assert address, log.read_text(encoding="utf-8")
            server = Server(process, int(address[1]), log)
            with server.client:
                yield server
            assert "Traceback" not in server.log(), server.log()
        finally:
            process.kill()
