"""Words why a data set could not be had from the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.errors import MissingFile, Unavailable, UserError, explain
from finetune.hub_errors import LOG_IN, causes, hub_message, naming_a_full_cache


@contextmanager
def hub_refusals(dataset: str, revision: str | None, key: str) -> Iterator[None]:
    try:
        with naming_a_full_cache():
            yield
    except Exception as error:
        if explain(error):  # ours, or the disk's
            raise
        # Not chained: the addresses in a library's message may hold a signature.
        raise _refusal(dataset, revision, key, error) from None


def _refusal(dataset: str, revision: str | None, key: str, error: Exception) -> UserError:
    from huggingface_hub import errors

    for cause in causes(error):
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return Unavailable(
                f"{key}: {dataset} is neither a local path nor in the cache, and HF_HUB_OFFLINE "
                "is set. Unset it, or run `finetune validate-data` first, with the network."
            )
        if isinstance(cause, errors.GatedRepoError):
            return Unavailable(
                f"{key}: {dataset} is gated. Accept its terms at "
                f"https://huggingface.co/datasets/{dataset}, then {LOG_IN}."
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return MissingFile(
                f"{key}: {dataset} has no revision {revision or 'main'} on the Hugging Face hub. "
                "Give one of its branches, tags or commits."
            )
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return MissingFile(
                f"{key}: {dataset} does not exist, as a path from {Path.cwd()} or as a data set "
                f"on the Hugging Face hub. Check the spelling; for a private one, {LOG_IN}."
            )
        if isinstance(cause, errors.HfHubHTTPError):
            return Unavailable(f"{key}: {hub_message(dataset, revision, cause)}")
    *_, first_cause = causes(error)
    return Unavailable(
        f"{key}: {dataset} is not a local path, and could not be downloaded from the Hugging Face "
        f"hub ({type(first_cause).__name__}). Check the path and the network, and try again."
    )
