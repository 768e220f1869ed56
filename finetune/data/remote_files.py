"""Lists the files at an fsspec URL, as a local file, folder or pattern is listed."""

import glob
import posixpath
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from finetune.data.folders import list_names
from finetune.stores import open_store, without_credentials

# What S3 and HTTP, Google's storage and the hub call a file's version.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "xet_hash")
_IN_A_URL = "%/:?#[]@!$&'()*+,;="
_SILENT_SECONDS = 60


@dataclass(frozen=True)
class RemoteFile:
    path: str  # in its file system
    name: str  # within its source
    size: int | None  # as it is stored
    version: str | None
    encoding: str | None = None  # Google's storage unpacks such an object as it is fetched


@dataclass
class RemoteListing:
    store: Any  # the fsspec file system
    files: list[RemoteFile]
    left_out: list[str] = field(default_factory=list)
    commit: str | None = None
    is_one_file: bool = False  # the URL is the file's own


def _described(path: str, name: str, info: dict[str, Any]) -> RemoteFile:
    versions = [str(info[key]).replace('"', "") for key in _VERSION_KEYS if info.get(key)]
    version = versions[0] if versions else None
    return RemoteFile(path, name, info.get("size"), version, info.get("contentEncoding"))


def file_now(store: Any, path: str, name: str) -> RemoteFile:
    store.invalidate_cache(path)
    try:
        return _described(path, name, store.info(path))
    except FileNotFoundError as error:
        # Over HTTP, fsspec calls any failure a missing file.
        status = getattr(error.__cause__, "status", None)
        if "http" in store.protocol and error.__cause__ and status not in (404, 410):
            raise error.__cause__ from None
        raise


async def _send_as_signed(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """Escapes only what no URL may hold. Encoded anew, a URL would no longer fit its signature."""
    from yarl import URL

    escaped = quote(str(request.url), safe=_IN_A_URL, errors="surrogateescape")
    request.url = URL(escaped, encoded=True)
    return await send(request)


def _on_the_web(url: str) -> RemoteListing:
    import aiohttp
    import fsspec

    # By default aiohttp ends any download after five minutes, and ignores proxies.
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    client = {
        "timeout": timeout,
        "trust_env": True,
        "requote_redirect_url": False,
        "middlewares": (_send_as_signed,),
    }
    store = fsspec.filesystem("http", encoded=True, client_kwargs=client)
    name = unquote(posixpath.basename(urlsplit(without_credentials(url)).path)) or "data"
    file = file_now(store, quote(url, safe=_IN_A_URL), name)
    return RemoteListing(store, [file], is_one_file=True)


def _at_commit(store: Any, path: str, commit: str | None) -> tuple[str, str | None]:
    """For hf://, so that all files are of one commit, which a run can come back to."""
    from huggingface_hub import repo_info

    if path.startswith("buckets/"):
        return path, None
    place = store.resolve_path(path)
    if commit is None:
        commit = repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
    return f"{kind}{place.repo_id}@{commit}/{place.path_in_repo}", commit


def _is_hidden(name: str, pattern: str) -> bool:
    """A local * passes over these, and fsspec's does not."""
    return "/." in f"/{name}" and "/." not in f"/{pattern}"


def folder_of(pattern: str) -> str:
    """What comes before the first part with a wildcard."""
    return re.split(r"[^/]*[*?\[]", pattern, maxsplit=1)[0]


def _matches(store: Any, path: str) -> tuple[str, dict[str, Any]]:
    """The folder that names start from, and what the path names there."""
    if not path.strip("/"):  # all of an archive
        return "", {"": {"type": "directory"}}
    try:
        info = store.info(path)
    except FileNotFoundError:
        if not glob.has_magic(path):
            raise
    else:
        return (path if info["type"] == "directory" else posixpath.dirname(path)), {path: info}
    root = folder_of(path)
    found = {}
    for match, info in sorted(store.glob(path, detail=True).items()):
        if not _is_hidden(match.removeprefix(root), path.removeprefix(root)):
            found[match] = info
    if not found:
        raise FileNotFoundError(path)
    return root, found


def _within(folder: str, path: str) -> str:
    return path.removeprefix(folder).lstrip("/")


def list_store(store: Any, path: str) -> RemoteListing:
    store.invalidate_cache()  # a program may have listed it long ago
    root, matches = _matches(store, path.rstrip("/"))
    files = {}
    left_out: list[str] = []
    for match, info in matches.items():
        if info["type"] != "directory":
            files[match] = info
            continue
        inside = {}
        for own, details in store.find(match, detail=True).items():
            if not own.endswith("/"):  # how a bucket's console marks a folder
                inside[Path(_within(match, own))] = (own, details)
        listing = list_names(inside)
        files.update(inside[name] for name in listing.files)
        left_out += [_within(root, inside[name][0]) for name in listing.left_out]
    described = [_described(own, _within(root, own), info) for own, info in files.items()]
    return RemoteListing(store, described, left_out, is_one_file=list(files) == [path])


def list_url(url: str, key: str, commit: str | None) -> RemoteListing:
    if url.startswith(("http://", "https://")):
        return _on_the_web(url)
    store, path = open_store(url, key)
    if not url.startswith("hf://"):
        return list_store(store, path)
    path, commit = _at_commit(store, path, commit)
    listing = list_store(store, path)
    listing.commit = commit
    return listing
