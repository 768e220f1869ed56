"""Reads an image's bytes from where a record says that they are: a file, a URL, or the record."""

import hashlib
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from finetune.errors import brief
from finetune.io import cache_folder

MOST_BYTES = 2**28
_SCHEMES = ("http", "https")
_SECONDS_TO_ANSWER = 30
_SECONDS_TO_DOWNLOAD = 300
_TOO_LARGE = f"is over the limit of {MOST_BYTES // 2**20} MiB. Scale it down"


class BadImage(Exception):
    """Says what is wrong with an image, and the remedy. The image's name goes before it."""


def is_url(text: str) -> bool:
    return text.lower().startswith(tuple(f"{scheme}://" for scheme in _SCHEMES))


@dataclass(frozen=True)
class ImageSource:
    name: str  # for messages, without any credentials
    location: str = ""  # an absolute path or a URL, unless the record holds the `content`
    content: bytes | None = field(default=None, repr=False)
    hosts: tuple[str, ...] = ()  # from which a URL may be fetched

    def local_path(self) -> Path:
        """Returns the image's file. A URL's or a record's bytes are put in the cache first."""
        if self.content is not None:
            return store_copy(self.content)
        if not is_url(self.location):
            path = Path(self.location)
            if path.parent == cache_folder.folder():
                cache_folder.hold(path.name)
            return path
        _require_allowed(self.location, self.hosts)
        name = f"url-{hashlib.sha256(self.location.encode(errors='replace')).hexdigest()}"
        cache_folder.hold(name)
        if not (cache_folder.folder() / name).exists():
            cache_folder.store(name, _download(self.location, self.hosts))
        return cache_folder.folder() / name


def copy_path(sha256: str) -> Path:
    return cache_folder.folder() / f"image-{sha256}"


def store_copy(content: bytes) -> Path:
    """Keeps an image's bytes in the cache under their digest, and returns that file."""
    if len(content) > MOST_BYTES:
        raise BadImage(_TOO_LARGE)
    path = copy_path(hashlib.sha256(content).hexdigest())
    cache_folder.hold(path.name)
    if not path.exists() or path.read_bytes() != content:
        cache_folder.store(path.name, content)
    return path


def read_bytes(path: Path) -> bytes:
    try:
        if not path.exists():
            raise BadImage(f"does not exist (looked for {brief(path)}). Check its path")
        if not path.is_file():
            raise BadImage("is not a regular file. Give an image file")
        if path.stat().st_size > MOST_BYTES:
            raise BadImage(_TOO_LARGE)
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"can't be read ({error.strerror}). Check the file") from None


def _require_allowed(url: str, hosts: tuple[str, ...], verb: str = "is at") -> None:
    try:
        parts = urlsplit(url)
        host = parts.hostname
    except ValueError:
        host = None
    if not host or parts.scheme not in _SCHEMES:
        raise BadImage(f"{verb} an address that is no http or https URL. Correct it")
    if not any(fnmatch(host, allowed.lower()) for allowed in hosts):
        raise BadImage(
            f"{verb} {brief(host, 80)}, and images are fetched only from the hosts in "
            "data.image_hosts. Add that host there, if you trust it"
        )


class _AllowedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, hosts: tuple[str, ...]) -> None:
        self.hosts = hosts

    def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:  # type: ignore[override]
        _require_allowed(arguments[-1], self.hosts, "redirects to")
        return super().redirect_request(*arguments)


def _download(url: str, hosts: tuple[str, ...]) -> bytes:
    opener = urllib.request.build_opener(_AllowedRedirects(hosts))
    opener.addheaders = [("User-Agent", "shardtune")]
    deadline = time.monotonic() + _SECONDS_TO_DOWNLOAD
    content = bytearray()
    try:
        with opener.open(url, timeout=_SECONDS_TO_ANSWER) as response:
            while block := response.read1(2**20):
                content += block
                if len(content) > MOST_BYTES:
                    raise BadImage(_TOO_LARGE)
                if time.monotonic() > deadline:
                    raise TimeoutError
            if response.length:
                raise BadImage("was cut short as it was fetched. Run the command again")
    except urllib.error.HTTPError as error:
        raise BadImage(f"can't be fetched (status {error.code}). Check its URL") from None
    except (OSError, HTTPException, ValueError) as error:
        # The error's own text may quote the URL's credentials.
        kind = type(getattr(error, "reason", error)).__name__
        raise BadImage(f"can't be fetched ({kind}). Check its URL and the network") from None
    return bytes(content)
