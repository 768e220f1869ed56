"""Stand-ins on loopback for a hub with one data set, and for a web server."""

import hashlib
import json
import posixpath
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

DATASET = "owner/rows"
_PAGE = 2  # entries of a listing


def _etag(content):
    return hashlib.sha1(content).hexdigest()


class Server:
    """Serves `files` by their paths."""

    def __init__(self):
        self.url = ""
        self.files = {}
        self.requests = []  # each one's method and address
        self.failure = None
        self.cut_short = None  # a part of the addresses whose answers end early
        self.has_etags = True
        self.head_headers = {}  # which replace the usual ones in the answer to a HEAD
        self.states_lengths = True  # in the answer to a GET

    def fail(self, status, headers=None, only=""):
        """From now on, for the addresses that hold `only`."""
        self.failure = status, headers or {}, only

    def downloads(self, name):
        return sum(method == "GET" and name in address for method, address in self.requests)

    def answer(self, path, query):
        if path not in self.files:
            return 404, {}, b""
        content = self.files[path]
        return 200, {"ETag": f'"{_etag(content)}"'} if self.has_etags else {}, content


class DataHub(Server):
    def __init__(self):
        super().__init__()
        self.commits = {}
        self.refs = {}
        self.is_gated = False

    def commit(self, files, ref="main"):
        sha = _etag(repr((len(self.commits), files)).encode())
        self.commits[sha] = files
        self.refs[ref] = sha
        return sha

    def answer(self, path, query):
        if path == f"/api/datasets/{DATASET}/auth-check":
            return (403, {"X-Error-Code": "GatedRepo"}, b"") if self.is_gated else (200, {}, b"")
        match = re.fullmatch(
            rf"(?:/api)?/datasets/{DATASET}(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?",
            path,
        )
        if not match:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        route, revision, name = match[1], unquote(match[2] or "main"), unquote(match[3] or "")
        sha = self.refs.get(revision, revision)
        if sha not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[sha]
        if route == "tree":
            return self._page(path, query, files, name)
        if route == "paths-info":
            entries = [entry for entry in _entries(files) if entry["path"] in query["paths"]]
            return 200, {}, json.dumps(entries).encode()
        if route != "resolve":
            info = {"id": DATASET, "sha": sha, "gated": self.is_gated and "auto"}
            return 200, {}, json.dumps(info).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}, b""
        return 200, {"X-Repo-Commit": sha, "ETag": f'"{_etag(files[name])}"'}, files[name]

    def _page(self, path, query, files, folder):
        recursive = query.get("recursive", ["false"])[0]
        inside = f"{folder}/".lstrip("/")
        entries = [entry for entry in _entries(files) if entry["path"].startswith(inside)]
        if recursive.lower() != "true":
            entries = [entry for entry in entries if posixpath.dirname(entry["path"]) == folder]
        if folder and not entries:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        start = int(query.get("cursor", [0])[0])
        headers = {}
        if start + _PAGE < len(entries):
            following = f"{self.url}{path}?recursive={recursive}&cursor={start + _PAGE}"
            headers["Link"] = f'<{following}>; rel="next"'
        return 200, headers, json.dumps(entries[start : start + _PAGE]).encode()


def _entries(files):
    folders = sorted({posixpath.dirname(name) for name in files} - {""})
    entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
    for name, content in files.items():
        entries.append({"type": "file", "path": name, "size": len(content), "oid": _etag(content)})
    return entries


@contextmanager
def serving(served):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append((self.command, self.path))
            served.authorization = self.headers.get("Authorization")
            address = urlsplit(self.path)
            form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            if served.failure and served.failure[2] in self.path:
                status, headers, body = *served.failure[:2], b""
            else:
                status, headers, body = served.answer(address.path, parse_qs(address.query or form))
            self.send_response(status)
            if self.command == "HEAD":
                headers = headers | {"Content-Length": len(body)} | served.head_headers
            elif served.states_lengths:
                headers = headers | {"Content-Length": len(body)}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if served.cut_short and served.cut_short in self.path:
                body = body[: body.find(b"\n") + 1]  # what is left reads as a whole file
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    served.url = f"http://127.0.0.1:{server.server_port}"
    try:
        yield served
    finally:
        server.shutdown()
        server.server_close()


def use_new_machine(monkeypatch, root):
    """With empty caches under `root`."""
    from huggingface_hub import HfFileSystem

    monkeypatch.setenv("SHARDTUNE_CACHE", str(root / "shardtune"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(root / "hub"))
    HfFileSystem.clear_instance_cache()


def use_hub(monkeypatch, hub):
    import datasets

    settings = {
        "constants.ENDPOINT": hub.url,
        "constants.HUGGINGFACE_CO_URL_TEMPLATE": hub.url
        + "/{repo_id}/resolve/{revision}/{filename}",
        "constants.HF_HUB_OFFLINE": False,
        "constants.HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "hf_api.api.endpoint": hub.url,
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.{name}", value)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)


@contextmanager
def only_loopback(monkeypatch):
    """Stops a look-up of any other host, and fails afterwards: a library may swallow the error."""
    others = []
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost", None):
            others.append(host)
            raise socket.gaierror("only loopback is allowed")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not others
