"""A real Ollama server on loopback, with a home of its own and its cloud features off."""

import json
import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import pytest

from tests.support.launch import ROOT, execute, free_port

OLLAMA = shutil.which("ollama", path=f"{ROOT}/.tools/ollama/bin:{os.environ['PATH']}")
needs_ollama = pytest.mark.skipif(not OLLAMA, reason="needs Ollama")


class Ollama:
    def __init__(self, home):
        self.host = f"127.0.0.1:{free_port()}"
        self.env = {
            "HOME": str(home),
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_HOST": self.host,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        self.created = 0

    def ask(self, path, **body):
        request = urllib.request.Request(
            f"http://{self.host}/api/{path}", json.dumps(body).encode() if body else None
        )
        return json.loads(urllib.request.urlopen(request, timeout=300).read())

    def create(self, folder):
        """As a user would. Gives the model's name."""
        self.created += 1
        name = f"export{self.created}"
        execute([OLLAMA, "create", name, "-f", folder / "Modelfile"], env=self.env)
        return name

    def chat(self, model, messages, max_tokens=1, **more):
        """Sampling is left to the Modelfile."""
        options = {"num_predict": max_tokens, "num_thread": 1}
        return self.ask(
            "chat", model=model, messages=messages, stream=False, options=options, **more
        )

    def prompt(self, model, messages, **more):
        reply = self.chat(model, messages, _debug_render_only=True, **more)
        return reply["_debug_info"]["rendered_template"]


@contextmanager
def serving_ollama(home):
    ollama = Ollama(home)
    log_file = home / "server.log"
    with log_file.open("w") as log:
        server = subprocess.Popen([OLLAMA, "serve"], env=ollama.env, stdout=log, stderr=log)
    try:
        for _ in range(1200):
            assert server.poll() is None, log_file.read_text()[-2000:]
            try:
                ollama.ask("version")
                break
            except OSError:
                time.sleep(0.05)
        yield ollama
    finally:
        server.terminate()  # so that it ends its runners
        server.wait()
