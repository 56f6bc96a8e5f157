"""llama.cpp's server, built for this machine, on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import asdict
from typing import Any

import numpy as np

from .. import layout
from ..workloads import Sampling, Tokens
from . import DRAFT

_HOST = "127.0.0.1"
_START_SECONDS = 120
_REQUEST_SECONDS = 3600


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return listener.getsockname()[1]


class Runner:
    """Settings are the server's long options. A switch is on if True and off if False."""

    def __init__(self, model: str, weights: str, threads: int, settings: dict) -> None:
        self._file = layout.gguf_file(model, weights)
        self._threads = threads
        self._settings = dict(settings)
        if DRAFT in settings:
            self._settings["model-draft"] = layout.gguf_file(self._settings.pop(DRAFT), weights)
        self._port = _free_port()
        self._server: subprocess.Popen | None = None
        self._scorer: Any = None
        # A proxy named in the environment has no business with loopback.
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def _request(self, path: str, body: dict | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url = f"http://{_HOST}:{self._port}{path}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with self._http.open(request, timeout=_REQUEST_SECONDS) as response:
            return json.load(response)

    def _start_server(self) -> None:
        options = {"model": self._file, "host": _HOST, "port": self._port, "threads": self._threads}
        options |= {"offline": True, "ui": False, "log-verbosity": 1, **self._settings}
        command = [str(layout.LLAMA_BIN / "llama-server")]
        for name, value in options.items():
            if isinstance(value, bool):
                command.append(f"--{name}" if value else f"--no-{name}")
            else:
                command += [f"--{name}", str(value)]
        self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        deadline = time.monotonic() + _START_SECONDS
        while self._server.poll() is None and time.monotonic() < deadline:
            try:
                self._request("/health")
                return
            except OSError:
                time.sleep(0.1)
        raise RuntimeError(f"the server did not start: {' '.join(command)}")

    def generate(
        self, prompts: list[Tokens], samples: int, new_tokens: int, sampling: Sampling
    ) -> list[list[Tokens]]:
        if self._server is None:
            self._start_server()
        body = {
            "prompt": prompts,
            "n_cmpl": samples,
            "n_predict": new_tokens,
            "samplers": ["top_k", "top_p", "temperature"],
            **{name: value for name, value in asdict(sampling).items() if value is not None},
            "return_tokens": True,
            "response_fields": ["index", "tokens"],
        }
        reply = self._request("/completion", body)
        results = reply if isinstance(reply, list) else [reply]
        tokens = [result["tokens"] for result in sorted(results, key=lambda r: r["index"])]
        return [tokens[start : start + samples] for start in range(0, len(tokens), samples)]

    def _new_scorer(self, context: int) -> Any:
        # The server gives no logits. The source package's bindings do, from the same build.
        os.environ["LLAMA_CPP_LIB_PATH"] = str(layout.LLAMA_BIN)
        sys.path.insert(0, str(layout.LLAMA_PACKAGE))
        from llama_cpp import Llama

        return Llama(
            str(self._file),
            n_ctx=context,
            n_threads=self._threads,
            n_threads_batch=self._threads,
            logits_all=True,
            verbose=False,
        )

    def logits(self, token_ids: Tokens) -> np.ndarray:
        self._scorer = self._scorer or self._new_scorer(len(token_ids))
        self._scorer.reset()
        self._scorer.eval(token_ids)
        return self._scorer.scores[: len(token_ids)]

    def close(self) -> None:
        if self._server is not None:
            self._server.kill()
            self._server.wait()
