"""Reads an image's bytes from where a record says that they are: a file, a URL, or the record."""

import base64
import hashlib
import re
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from finetune.errors import brief
from finetune.io import cache_folder

MOST_BYTES = 2**28
_SCHEMES = ("http", "https")
_HOST = re.compile(r"[\w.:-]+")
_IN_A_URL = "%/:?[]@!$&'()*+,;="
_SECONDS_TO_ANSWER = 30
_SECONDS_TO_DOWNLOAD = 300
_TOO_LARGE = f"is over the limit of {MOST_BYTES // 2**20} MiB. Scale it down"


class BadImage(Exception):
    """Says what is wrong with an image, and the remedy. The image's name goes before it."""


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(tuple(f"{scheme}://" for scheme in _SCHEMES))


def public_name(location: str) -> str:
    """Returns a path or a URL for a message, without the login, query or fragment of a URL."""
    scheme, has_scheme, rest = location.partition("://")
    if not has_scheme:
        return brief(location, 150)
    return brief(f"{scheme}://{re.split('[?#]', rest)[0].rpartition('@')[2]}", 150)


@dataclass(unsafe_hash=True)
class ImageSource:
    name: str = field(compare=False)  # for messages, without any credentials
    location: str = ""  # an absolute path or a URL, unless the record holds the `content`
    content: bytes | None = field(default=None, repr=False)
    hosts: tuple[str, ...] = field(default=(), compare=False)  # from which a URL may be fetched
    # What `images.checked` found. A record's turns ask for it many times.
    outcome: Any = field(default=None, init=False, compare=False, repr=False)

    def file(self) -> Path:
        """Returns the file at its path, or the one in which the cache keeps its URL's image."""
        if is_url(self.location):
            _require_allowed(self.location, self.hosts)
            digest = hashlib.sha256(self.location.encode(errors="replace")).hexdigest()
            path = cache_folder.folder() / f"url-{digest}"
        else:
            path = Path(self.location)
        if path.parent == cache_folder.folder():
            cache_folder.hold(path.name)
        return path


def copy_path(sha256: str) -> Path:
    return cache_folder.folder() / f"image-{sha256}"


def store_copy(content: bytes) -> Path:
    """Keeps an image's bytes in the cache under their digest, and returns that file."""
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
        host, port = parts.hostname or "", parts.port
    except ValueError:
        host = ""
    if not _HOST.fullmatch(host) or parts.scheme not in _SCHEMES:
        raise BadImage(f"{verb} an address that is no http or https URL. Correct it")
    patterns = [allowed.lower().split("://")[-1].rstrip("/") for allowed in hosts]
    if not any(fnmatchcase(name, each) for name in (host, f"{host}:{port}") for each in patterns):
        raise BadImage(
            f"{verb} {brief(host, 80)}, and images are fetched only from the hosts in "
            "data.image_hosts. Add that host there, if you trust it"
        )


def _request(url: str) -> urllib.request.Request:
    """Returns the request for a URL as people write it. No redirect is given its login."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    path, query = (quote(text, _IN_A_URL) for text in (parts.path, parts.query))
    address = parts._replace(netloc=host, path=path, query=query, fragment="").geturl()
    request = urllib.request.Request(address, headers={"User-Agent": "shardtune"})
    if login:
        secret = base64.b64encode(unquote(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    return request


class _AllowedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, hosts: tuple[str, ...]) -> None:
        self.hosts = hosts

    def redirect_request(self, *arguments: Any) -> urllib.request.Request:  # type: ignore[override]
        _, response, *_, url = arguments
        response.close()  # or its body would be read, however large
        _require_allowed(url, self.hosts, "redirects to")
        return _request(url)


def download(url: str, hosts: tuple[str, ...]) -> bytes:
    _require_allowed(url, hosts)
    opener = urllib.request.build_opener(_AllowedRedirects(hosts))
    deadline = time.monotonic() + _SECONDS_TO_DOWNLOAD
    content = bytearray()
    try:
        with opener.open(_request(url), timeout=_SECONDS_TO_ANSWER) as response:
            if (response.length or 0) > MOST_BYTES:
                raise BadImage(_TOO_LARGE)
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
        kind = type(error.reason if isinstance(error, urllib.error.URLError) else error).__name__
        raise BadImage(f"can't be fetched ({kind}). Check its URL and the network") from None
    return bytes(content)
