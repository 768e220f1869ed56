"""Fetches the files at an fsspec URL, unless their local copies are known to be current."""

import glob
import hashlib
import os
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from finetune.data.copies import (
    Copy,
    Fetched,
    copies_folder,
    find_copy,
    index_path,
    require_within,
    store_copy,
)
from finetune.data.formats.folders import list_names
from finetune.errors import BadData, MissingFile, Unavailable, UserError, brief, explain, note
from finetune.io.files import expand_path, require_space, write_text
from finetune.io.stores import open_store, refusals_of, without_credentials

# What S3 and HTTP, Google's storage and the hub call a file's version.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "xet_hash")
_IN_A_URL = "%/:?#[]@!$&'()*+,;="
_TIMEOUT_SECONDS = 60

SIGNED_URLS = "SHARDTUNE_SIGNED_URLS"
_URL = re.compile(r"(\w+::)*\w+://")
_IN_ARCHIVE = re.compile(r"(?P<kind>zip|tar)://(?P<inside>.*?)::(?P<archive>.+)")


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
    is_one_file: bool = False  # the URL names the file itself


def _remote_file(path: str, name: str, info: dict[str, Any]) -> RemoteFile:
    versions = [str(info[key]).replace('"', "") for key in _VERSION_KEYS if info.get(key)]
    version = versions[0] if versions else None
    return RemoteFile(path, name, info.get("size"), version, info.get("contentEncoding"))


def _current_info(store: Any, path: str, name: str) -> RemoteFile:
    store.invalidate_cache(path)
    try:
        return _remote_file(path, name, store.info(path))
    except FileNotFoundError as error:
        # Over HTTP, fsspec calls any failure a missing file.
        status = getattr(error.__cause__, "status", None)
        if "http" in store.protocol and error.__cause__ and status not in (404, 410):
            raise error.__cause__ from None
        raise


async def _send_as_signed(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """Sends a request, escaping only what no URL may hold: more would break its signature."""
    from yarl import URL

    escaped = quote(str(request.url), safe=_IN_A_URL, errors="surrogateescape")
    request.url = URL(escaped, encoded=True)
    return await send(request)


def _list_http(url: str) -> RemoteListing:
    import aiohttp
    import fsspec

    # By default aiohttp ends any download after five minutes, and ignores proxies.
    timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
    client = {
        "timeout": timeout,
        "trust_env": True,
        "requote_redirect_url": False,
        "middlewares": (_send_as_signed,),
    }
    store = fsspec.filesystem("http", encoded=True, client_kwargs=client)
    name = unquote(posixpath.basename(urlsplit(without_credentials(url)).path)) or "data"
    file = _current_info(store, quote(url, safe=_IN_A_URL), name)
    return RemoteListing(store, [file], is_one_file=True)


def _at_commit(store: Any, path: str, commit: str | None) -> tuple[str, str | None]:
    """Pins an hf:// path to a commit, so that all files are of one that a run can resume from."""
    from huggingface_hub import repo_info

    if path.startswith("buckets/"):
        return path, None
    place = store.resolve_path(path)
    if commit is None:
        commit = repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
    return f"{kind}{place.repo_id}@{commit}/{place.path_in_repo}", commit


def _is_hidden(name: str, pattern: str) -> bool:
    """Says whether a local glob would skip the name for its leading dot. fsspec's glob does not."""
    return "/." in f"/{name}" and "/." not in f"/{pattern}"


def folder_of(pattern: str) -> str:
    """Returns what comes before the first part of the pattern that has a wildcard."""
    return re.split(r"[^/]*[*?\[]", pattern, maxsplit=1)[0]


def _matches(store: Any, path: str) -> tuple[str, dict[str, Any]]:
    """Returns the folder that names are relative to, and the info of all that the path matches."""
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


def _list_store(store: Any, path: str) -> RemoteListing:
    store.invalidate_cache()  # a program may have listed it long ago
    root, matches = _matches(store, path.rstrip("/"))
    files = {}
    left_out: list[str] = []
    for match, info in matches.items():
        if info["type"] != "directory":
            files[match] = info
            continue
        inside = {}
        for member, details in store.find(match, detail=True).items():
            if not member.endswith("/"):  # how a bucket's console marks a folder
                inside[Path(_within(match, member))] = (member, details)
        listing = list_names(inside)
        files.update(inside[name] for name in listing.files)
        left_out += [_within(root, inside[name][0]) for name in listing.left_out]
    described = [_remote_file(file, _within(root, file), info) for file, info in files.items()]
    return RemoteListing(store, described, left_out, is_one_file=list(files) == [path])


def _list_url(url: str, key: str, commit: str | None) -> RemoteListing:
    if url.startswith(("http://", "https://")):
        return _list_http(url)
    store, path = open_store(url, key)
    if not url.startswith("hf://"):
        return _list_store(store, path)
    path, commit = _at_commit(store, path, commit)
    listing = _list_store(store, path)
    listing.commit = commit
    return listing


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def export_signed_urls(urls: list[str]) -> None:
    """Passes signed URLs, which a config leaves out, to this process and the ranks it starts."""
    names = set(map(without_credentials, urls))
    others = [url for url in _signed_urls() if without_credentials(url) not in names]
    os.environ[SIGNED_URLS] = "\n".join([*urls, *others])


def _signed_urls() -> list[str]:
    return [line.strip() for line in os.environ.get(SIGNED_URLS, "").splitlines()]


def _with_credentials(url: str, key: str) -> str:
    matches = {signed for signed in _signed_urls() if without_credentials(signed) == url}
    if len(matches) > 1:
        raise UserError(
            f"{key}: several URLs are {url} but for their login or query, which a written config "
            "leaves out. Write the whole URLs into the config yourself."
        )
    return matches.pop() if matches else url


def _query_digest(url: str) -> str | None:
    """Returns a digest of the query, which may choose the file but is too secret to store."""
    query = url.rpartition("?")[2]
    if "?" not in url or "=" not in query:
        return None
    return hashlib.sha256(query.encode()).hexdigest()


def fetch_url(url: str, key: str, earlier: dict[str, Any] | None, max_bytes: int | None) -> Fetched:
    """Returns local copies of the files at a URL. `earlier` is what a run recorded of them."""
    url = _with_credentials(url, key)
    query = _query_digest(url)
    if earlier and query is None:
        query = earlier.get("query_sha256")
    if earlier and query != earlier.get("query_sha256"):
        earlier = None  # the tokens will tell whether it is still the run's data
    download = _Download(url, key, earlier, max_bytes)
    return replace(download.as_recorded() or download.fetched(), query_sha256=query)


@dataclass
class _Download:
    url: str
    key: str
    earlier: dict[str, Any] | None
    max_bytes: int | None

    def _label(self, name: str, is_one_file: bool = False) -> str:
        """Returns the URL of one file of the source, without credentials."""
        url = without_credentials(self.url)
        if is_one_file:
            return url
        if parts := _IN_ARCHIVE.fullmatch(url):
            folder = folder_of(parts["inside"]).rstrip("/")
            inside = f"{folder}/{name}".lstrip("/")
            return f"{parts['kind']}://{inside}::{parts['archive']}"
        return f"{folder_of(url).rstrip('/')}/{name}"

    def as_recorded(self) -> Fetched | None:
        """Returns the copies that the run began with, or None unless all are intact."""
        if self.earlier is None:
            return None
        copies = []
        for file in self.earlier["files"]:
            copy = find_copy(file["sha256"], file["url"], file["name"])
            if copy is None:
                return None
            copies.append(copy)
        return Fetched(tuple(copies), self.earlier["revision"])

    def fetched(self) -> Fetched:
        if parts := _IN_ARCHIVE.fullmatch(self.url):
            return self._from_archive(**parts.groupdict())
        commit = self.earlier["revision"] if self.earlier else None
        with refusals_of(self.url, self.key):
            listing = _list_url(os.path.expandvars(self.url), self.key, commit)
        copies = self._copies(listing)
        etag = listing.files[0].version if listing.is_one_file else None
        left_out = tuple(map(self._label, listing.left_out))
        return Fetched(copies, listing.commit or etag, left_out)

    def _archive(self, archive: str) -> tuple[Path, str | None]:
        """Returns an entire archive's path and revision, since not every server sends ranges."""
        if not is_url(archive):
            path = Path(expand_path(archive, self.key))
            if not path.is_file():
                raise MissingFile(
                    f"{self.key}: {archive} does not exist. Relative paths start from {Path.cwd()}."
                )
            return path, None
        earlier = None
        if self.earlier:
            earlier = {"revision": self.earlier["revision"], "files": []}
        outer = replace(self, url=archive, earlier=earlier).fetched()
        if len(outer.files) != 1:
            raise UserError(f"{self.key}: {without_credentials(archive)} should be one archive.")
        return outer.files[0].path, outer.revision

    def _from_archive(self, kind: str, inside: str, archive: str) -> Fetched:
        import fsspec

        path, revision = self._archive(archive)
        with path.open("rb") as file, _archive_errors(self.url, self.key):
            store = fsspec.filesystem(kind, fo=file, skip_instance_cache=True)
            listing = _list_store(store, inside.lstrip("/"))
            members = self._wanted(listing)
            require_within(sum(member.size or 0 for member in members), self.max_bytes)
            copies = []
            for member in members:
                label = self._label(member.name, listing.is_one_file)
                unpack = partial(store.get_file, member.path)
                copies.append(store_copy(unpack, label, member.name))
        return Fetched(tuple(copies), revision, tuple(map(self._label, listing.left_out)))

    def _wanted(self, listing: RemoteListing) -> list[RemoteFile]:
        """Returns the files to fetch. A resumed run leaves out those added since it began."""
        recorded = {file["name"] for file in self.earlier["files"]} if self.earlier else set()
        return [file for file in listing.files if file.name in recorded] or listing.files

    def _copies(self, listing: RemoteListing) -> tuple[Copy, ...]:
        files = self._wanted(listing)
        require_within(sum(file.size or 0 for file in files), self.max_bytes)
        copies = {}
        for file in files:
            # Without a version, nothing shows that a copy is still right.
            if file.version and self._index_path(file).exists():
                label = self._label(file.name, listing.is_one_file)
                if copy := find_copy(self._index_path(file).read_text(), label, file.name):
                    copies[file] = copy
        if missing := [file for file in files if file not in copies]:
            copies |= self._downloaded(listing, missing)
        return tuple(copies[file] for file in files)

    def _index_path(self, file: RemoteFile) -> Path:
        return index_path(os.path.expandvars(self.url), file.name, file.version, file.size)

    def _downloaded(
        self, listing: RemoteListing, files: list[RemoteFile]
    ) -> dict[RemoteFile, Copy]:
        name = without_credentials(self.url)
        size = sum(file.size or 0 for file in files)
        require_space(copies_folder(), size, f"the copy of {name}")
        note(f"Fetching {name}" + (f" ({size / 1e6:,.1f} MB)." if size else "."))
        copies = {}
        with _progress_bar(size) as advance:
            for file in files:
                label = self._label(file.name, listing.is_one_file)
                write = partial(self._write, listing.store, file, label, advance)
                copies[file] = store_copy(write, label, file.name)
                # A server may answer a HEAD without looking at the file, and so with any version.
                is_as_listed = _has_listed_size(file, copies[file].path)
                if file.version and is_as_listed:
                    write_text(self._index_path(file), copies[file].sha256)
        return copies

    def _write(
        self, store: Any, file: RemoteFile, label: str, advance: Callable[[int], None], path: Path
    ) -> None:
        from fsspec.callbacks import Callback

        shown = 0

        def show(_size: int | None, done: int) -> None:
            nonlocal shown
            advance(done - shown)
            shown = done

        callback = Callback(hooks={"bar": show})
        # With headers, gcsfs makes one request. Ranges of an encoded object can't be unpacked.
        options = {"headers": {"Accept-Encoding": file.encoding}} if file.encoding else {}
        with refusals_of(label, self.key):
            store.get_file(file.path, str(path), callback=callback, **options)
            is_as_listed = _has_listed_size(file, path)
            has_changed = False
            if file.version or not is_as_listed:
                has_changed = _current_info(store, file.path, file.name) != file
        # The length that came with the download counts for more than the listing's.
        size = path.stat().st_size
        is_cut_short = not is_as_listed and size < (file.size or 0) and size != callback.size
        if has_changed or is_cut_short:
            raise Unavailable(
                f"{self.key}: {label} was cut short, or changed while it was being fetched. "
                "Run the same command again."
            )


def _has_listed_size(file: RemoteFile, copy: Path) -> bool:
    """Says whether the copy has the listed size, or the content's size is not listed."""
    return bool(file.encoding) or file.size in (None, copy.stat().st_size)


@contextmanager
def _progress_bar(size: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many more bytes have come."""
    from rich import console, progress

    terminal = console.Console(stderr=True)
    with progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=terminal,
        transient=True,
        disable=not terminal.is_terminal,
    ) as bar:
        yield partial(bar.advance, bar.add_task("", total=size or None))


@contextmanager
def _archive_errors(url: str, key: str) -> Iterator[None]:
    name = f"{key}: {without_credentials(url)}"
    try:
        yield
    except FileNotFoundError:
        raise MissingFile(f"{name} does not exist in its archive. Check the name.") from None
    except Exception as error:  # Each kind of archive and of compression raises its own types.
        if explain(error):
            raise
        raise BadData(f"{name} can't be unpacked ({brief(error)}). Check the archive.") from None
