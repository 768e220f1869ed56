"""A stand-in for the Hugging Face hub, on loopback, with one repository to download.

After `accept_uploads`, it also takes new ones.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.hub_uploads import TOKEN, Uploads

REPO = "owner/model"
# The text of the RuntimeError with which hf_xet reports a full disk.
XET_WITHOUT_ROOM = (
    "Task error: File reconstruction error: IO Error: No space left on device (os error 28)"
)


class Hub:
    def __init__(self, monkeypatch, root):
        self.monkeypatch = monkeypatch
        self.root = root
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.failure = None
        self.endpoint = None
        self.uploads = None

    def commit(self, folder, ref="main"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commits[sha].setdefault("README.md", b"A model.")
        self.refs[ref] = sha
        return sha

    def fail(self, status, headers=None, only=""):
        """From now on, for the addresses that hold `only`."""
        self.failure = status, headers or {}, only

    def go_offline(self):
        self.monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def use_cache(self, name):
        self.monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(self.root / name))

    def accept_uploads(self):
        """Logs the client in, and gives what keeps the new repositories."""
        self.uploads = Uploads(self.endpoint)
        self.monkeypatch.setenv("HF_ENDPOINT", self.endpoint)
        self.monkeypatch.setenv("HF_TOKEN", TOKEN)
        settings = {
            "HF_TOKEN_PATH": str(self.root / "no-token"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_XET": True,  # so large files go by Git LFS, which is plain HTTP
        }
        for name, value in settings.items():
            self.monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        return self.uploads

    def answer(self, path, method="GET", headers=None, body=b""):
        self.requests.append(path)
        if self.failure and self.failure[2] in path:
            return *self.failure[:2], b""
        if self.uploads and not re.match(rf"(/api/models)?/{REPO}(/|$)", path):
            return self.uploads.answer(method, path, headers or {}, body)
        api = re.fullmatch(rf"/api/models/{REPO}(?:/(revision|tree)/([^/]+))?", path)
        download = re.fullmatch(rf"/{REPO}/resolve/([^/]+)/(.+)", path)
        if not api and not download and f"/{REPO}/" in path:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if not api and not download:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revision = unquote((api[2] or "main") if api else download[1])
        sha = self.refs.get(revision, revision)
        if sha not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[sha]
        if api and api[1] == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": _etag(content)}
                for name, content in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if api:
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": REPO, "sha": sha, "siblings": siblings}).encode()
        if download[2] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}, b""
        content = files[download[2]]
        return 200, {"X-Repo-Commit": sha, "ETag": f'"{_etag(content)}"'}, content


def _etag(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving(monkeypatch, root):
    """Points huggingface_hub at it, with an empty cache under `root` and no token."""
    hub = Hub(monkeypatch, root)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = urlsplit(self.path).path
            status, headers, body = hub.answer(path, self.command, self.headers, sent)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    hub.endpoint = endpoint
    settings = {
        "constants.ENDPOINT": endpoint,
        "constants.HUGGINGFACE_CO_URL_TEMPLATE": endpoint
        + "/{repo_id}/resolve/{revision}/{filename}",
        "constants.HF_HUB_OFFLINE": False,
        "constants.HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "hf_api.api.endpoint": endpoint,
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.{name}", value)
    hub.use_cache("hub-cache")
    try:
        yield hub
    finally:
        server.shutdown()
        server.server_close()
