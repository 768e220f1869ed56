"""Checks `generate`'s options for sampling, for the command and for `finetune.api` alike."""

from collections.abc import Sequence
from typing import Any

from finetune.errors import UserError, log
from finetune.inference.sampling import Sampling


def sampling_from(stop: str | Sequence[str] | None, **options: Any) -> Sampling:
    """Returns the options as a Sampling, and refuses those that would do nothing."""
    texts = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    sampling = Sampling(stop=() if stop is None else texts, **options)
    try:
        "".join(sampling.stop).encode()
    except UnicodeEncodeError:
        raise UserError("stop holds bytes that are not UTF-8. Give whole characters.") from None
    if sampling.temperature == 0:
        cause = "does nothing at temperature 0, which always takes the likeliest token"
        remedy = "Give a temperature, such as 0.7."
        for name in ("top_k", "min_p"):
            if getattr(sampling, name):
                raise UserError(f"{name} {cause}. {remedy}")
        if sampling.top_p < 1:
            log.warning(f"top_p {cause}. {remedy}")
    return sampling
