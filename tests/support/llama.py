"""Exports to GGUF, and serves the file with llama.cpp on loopback."""

import json
import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest

from tests.support.launch import ROOT, free_port
from utils import export

SERVER = shutil.which("llama-server", path=f"{ROOT}/.tools/llama/bin:{os.environ['PATH']}")
needs_llama_cpp = pytest.mark.skipif(not SERVER, reason="needs llama.cpp")


@contextmanager
def llama_cpp(out, *source, flags=()):
    export.main([*map(str, source), "--format", "gguf", "--out", str(out)])
    port = free_port()
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-c",
        2048,
        "-np",
        1,
        "-t",
        1,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
        "--no-warmup",
        "--offline",
        *flags,
    ]
    with open(f"{out}.log", "w") as log:
        server = subprocess.Popen([SERVER, "-m", out, *map(str, options)], stdout=log, stderr=log)

    def ask(path, **body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{path}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        return json.loads(
            urllib.request.urlopen(request, timeout=120).read().decode(errors="replace")
        )

    try:
        for _ in range(1200):
            assert server.poll() is None, out.with_suffix(".gguf.log").read_text()[-2000:]
            try:
                ask("tokenize", content="")
                break
            except OSError:
                time.sleep(0.05)
        yield ask
    finally:
        server.kill()
        server.wait()
