"""Opens fsspec URLs, and reports a store's errors without the secrets in its URL."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from finetune.errors import (
    NO_ROOM,
    MissingFile,
    Unavailable,
    UserError,
    brief,
    need,
    os_error_behind,
)

# The module that fsspec needs for each protocol, and our extra that installs it.
_CLIENTS = {
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
}
# A password may hold a slash. An @ later in a path, as in hf://datasets/a/b@main, is no login.
_LOGIN = re.compile(r"://([^\s/?]*|[^\s/:?]*:(?!\d+[/?]|:)\S*?(@[^\s/?]*)?)@")
_QUERY = re.compile(r"(://\S*?)\?\S*=\S*")  # a ? with no = after it is a pattern's
_WHOLE_URLS_QUERY = re.compile(r"^([\w+:]+://[^?\n]*)\?[^\s=]*=.*")  # it may hold spaces
_BUCKET_WITH_LOGIN = re.compile(r"(s3a?|gs|gcs|hf)://[^/@]*(:(?!:)[^@]*)?@")


def without_credentials(text: str) -> str:
    """Drops the login and the query from `text` if it is a URL, or else from each URL in it."""
    without_login = _LOGIN.sub("://", text)
    return _QUERY.sub(r"\1", _WHOLE_URLS_QUERY.sub(r"\1", without_login))


def check_url(url: str, key: str) -> None:
    """Refuses a login in a bucket's URL, or a protocol without a client. It needs no network."""
    import fsspec

    if _BUCKET_WITH_LOGIN.search(url) and without_credentials(url) != url:
        raise UserError(
            f"{key}: {without_credentials(url)} takes no login in its URL. "
            "Give it as that store's own tools take it, such as in AWS_ACCESS_KEY_ID or HF_TOKEN."
        )
    # A chain such as zip://a.jsonl::s3://bucket/a.zip has several protocols.
    for protocol in re.findall(r"(?:^|::)(\w+)://", url):
        if protocol in _CLIENTS:
            module, extra = _CLIENTS[protocol]
            need(module, f"{key}: {protocol}://", extra)
        try:
            fsspec.get_filesystem_class(protocol)
        except (ValueError, ImportError) as error:
            raise UserError(f"{key}: {protocol}:// can't be opened. {brief(error)}") from error


def open_store(url: str, key: str) -> tuple[Any, str]:
    """Returns the URL's fsspec file system, and the path within it."""
    import fsspec

    url = os.path.expandvars(url)
    check_url(url, key)
    with refusals_of(url, key):
        return fsspec.core.url_to_fs(url)


@contextmanager
def refusals_of(url: str, key: str) -> Iterator[None]:
    """Reports any exception as the store's, since each client has its own exception types."""
    name = f"{key}: {without_credentials(url)}"
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise MissingFile(f"{name} does not exist. Check the URL.") from None
    except Exception as error:
        failure = os_error_behind(error)
        if failure and failure.errno in NO_ROOM:
            raise failure from None
        cause = brief(without_credentials(f"{type(error).__name__}: {error}"))
        raise Unavailable(
            f"{name} did not answer as it should ({cause}). "
            "Check the URL, your credentials and the network."
        ) from None
