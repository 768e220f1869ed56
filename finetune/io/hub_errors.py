"""Turns a failed request to the Hugging Face hub into an error for the user.

No message quotes the request or the response, whose URLs may hold a signature.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from finetune.errors import NO_ROOM, DiskError, MissingFile, Unavailable, UserError, os_error_behind

LOG_IN = "run `hf auth login` or set HF_TOKEN"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and its causes. huggingface_hub wraps most statuses in a cache miss."""
    while error is not None:
        yield error
        error = error.__cause__


@contextmanager
def naming_a_full_cache() -> Iterator[None]:
    """Raises DiskError for a download without room, which hf_xet reports as a RuntimeError."""
    from huggingface_hub import constants

    try:
        yield
    except Exception as error:
        failure = os_error_behind(error)
        if failure is None or failure.errno not in NO_ROOM:
            raise
        raise DiskError(
            f"{constants.HF_HUB_CACHE}: {failure.strerror}. Make room for the download, or set "
            "HF_HUB_CACHE to a folder on another disk, then run the same command again."
        ) from None


def download_error(repo: str, revision: str | None, error: BaseException) -> UserError:
    """Returns the error to show for a failed download: MissingFile if a typo may be the cause."""
    from huggingface_hub import errors

    elsewhere = f"run `hf download {repo} --local-dir DIR` elsewhere and give DIR."
    for cause in causes(error):
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return Unavailable(
                f"{repo} is not all in the Hugging Face cache, and HF_HUB_OFFLINE is set. "
                f"Unset it, or {elsewhere}"
            )
        if isinstance(cause, errors.GatedRepoError):  # a subclass of RepositoryNotFoundError
            return Unavailable(
                f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
                f"then {LOG_IN}."
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return MissingFile(
                f"{repo} has no revision {revision or 'main'} on the Hugging Face hub. "
                "Give one of its branches, tags or commits after the @, or a folder with a copy."
            )
        if isinstance(cause, errors.DisabledRepoError):
            return Unavailable(
                f"The Hugging Face hub has disabled {repo}. Give a copy, or another model."
            )
        if isinstance(cause, errors.RepositoryNotFoundError):
            return MissingFile(
                f"{repo} is neither a folder nor a model on the Hugging Face hub. "
                f"Check the spelling; for a private model, {LOG_IN}."
            )
        if isinstance(cause, errors.HfHubHTTPError):
            return Unavailable(_download_by_status(repo, cause.response))
    *_, first_cause = causes(error)
    return Unavailable(
        f"{repo} is not a folder, and could not be downloaded ({type(first_cause).__name__}). "
        f"Check the path or the network, or {elsewhere}"
    )


def _download_by_status(repo: str, response: Any) -> str:
    status = response.status_code
    if response.headers.get("X-Error-Code") == "EgressLimitReached":
        return (
            f"The Hugging Face hub refuses {repo}, since a download limit is reached "
            f"(HTTP {status}). Try again later, or give a folder with a copy."
        )
    if status == 401:
        return (
            f"The Hugging Face hub rejects your token for {repo} (HTTP 401). "
            f"It may have expired: make a new one, then {LOG_IN}."
        )
    if status == 403:
        return (
            f"Your token has no permission to read {repo} (HTTP 403). A fine-grained token needs "
            "read access to it, or to public gated repositories: see "
            "https://huggingface.co/settings/tokens."
        )
    if status == 429:
        return (
            f"The Hugging Face hub's rate limit stopped the download of {repo} (HTTP 429). "
            f"Try again in {_retry_delay(response)}. For a higher limit, {LOG_IN}."
        )
    if status >= 500:
        return (
            f"The Hugging Face hub is unavailable (HTTP {status}), so {repo} could not be "
            "downloaded. Try again later."
        )
    return (
        f"The Hugging Face hub answered a request for {repo} with HTTP {status}. "
        "Check HF_ENDPOINT and any proxy, or give a folder with a copy."
    )


def upload_error(repo: str, error: Exception) -> Unavailable:
    """Returns the error to show for a failed upload."""
    from huggingface_hub import errors

    for cause in causes(error):
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return Unavailable(f"HF_HUB_OFFLINE is set, so nothing goes to {repo}. Unset it.")
        if isinstance(cause, errors.HfHubHTTPError):
            return Unavailable(_upload_by_status(repo, cause.response))
    *_, first_cause = causes(error)
    return Unavailable(
        f"The Hugging Face hub could not be reached for {repo} ({type(first_cause).__name__}). "
        "Check the network and HF_ENDPOINT."
    )


def _upload_by_status(repo: str, response: Any) -> str:
    status = response.status_code
    if status == 401:
        return _download_by_status(repo, response)
    if status in (403, 404):
        return (
            f"The Hugging Face hub does not let you write to {repo} (HTTP {status}). Check the "
            "owner's name and storage quota, and that your token may write there: see "
            "https://huggingface.co/settings/tokens."
        )
    if status == 429:
        return (
            f"The Hugging Face hub's rate limit stopped the upload to {repo} (HTTP 429). "
            f"Try again in {_retry_delay(response)}."
        )
    if status >= 500:
        return f"The Hugging Face hub is unavailable (HTTP {status}). Try again later."
    if response.url.path.endswith("/validate-yaml"):
        return (
            f"The Hugging Face hub rejects the model card for {repo} (HTTP {status}). "
            "Check the header of README.md, whose licence is the base's."
        )
    return (
        f"The Hugging Face hub answered the upload to {repo} with HTTP {status}. "
        "Check HF_ENDPOINT and any proxy."
    )


def _retry_delay(response: Any) -> str:
    if until_reset := re.search(r"\bt=(\d+)", response.headers.get("RateLimit", "")):
        return f"{until_reset[1]} seconds"
    seconds = response.headers.get("Retry-After", "")
    return f"{seconds} seconds" if seconds.isdigit() else "a few minutes"
