"""The sampling options, and the choice of each row's next token on the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.errors import UserError, brief, log

MOST_ANSWERS = 1024  # to one prompt
_BLOCK = 256  # tokens of the vocabulary
_NUMBERS_PER_TOKEN = 2**16  # more than one draw takes
_COLDEST = 1e-30  # a temperature that float32 can still divide by
# SplitMix64's increment, and its shifts and multipliers.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


@dataclass(frozen=True)
class Sampling:
    """The filters apply after the temperature, and in transformers' order: top-k, top-p, min-p.

    A Generator puts `max_tokens`, `seed` and `n` into each request. Its Sampler reads the rest.
    """

    max_tokens: int = 256
    temperature: float = 0.0  # greedy
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0  # every token
    min_p: float = 0.0
    stop: tuple[str, ...] = ()  # texts that end an answer
    n: int = 1  # answers to each prompt

    def __post_init__(self) -> None:
        whole_numbers = {"max_tokens": 1, "seed": 0, "top_k": 0, "n": 1}
        for name, least in whole_numbers.items():
            value = getattr(self, name)
            is_whole = isinstance(value, int | np.integer)
            self._require(name, is_whole and value >= least, f"a whole number from {least}")
        self._require("temperature", 0 <= self.temperature < math.inf, "at least 0")
        self._require("top_p", self.top_p > 0, "above 0")
        self._require("min_p", 0 <= self.min_p <= 1, "from 0 to 1")
        self._require("n", self.n <= MOST_ANSWERS, f"at most {MOST_ANSWERS:,}")
        are_texts = all(isinstance(text, str) and text for text in self.stop)
        self._require("stop", are_texts, "texts that are not empty")
        if self.n > 1 and self.temperature == 0:
            raise UserError(
                f"n is {self.n}, and at temperature 0 every answer is the same. "
                "Give a temperature, such as 0.7."
            )

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"{name} should be {rule}, not {brief(getattr(self, name), 40)}.")

    @property
    def sorts(self) -> bool:
        """Says whether a draw sorts the whole vocabulary."""
        return self.temperature > 0 and self.top_p < 1 and not self.top_k


def sampling_from(stop: str | Sequence[str] | None, **options: Any) -> Sampling:
    """Returns `generate`'s options as a Sampling, and refuses those that would do nothing."""
    texts = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    sampling = Sampling(stop=() if stop is None else texts, **options)
    try:
        "".join(sampling.stop).encode()
    except UnicodeEncodeError:
        raise UserError("stop holds bytes that are not UTF-8. Give whole characters.") from None
    if sampling.temperature == 0:
        cause = "does nothing at temperature 0, which is greedy"
        remedy = "Give a temperature, such as 0.7."
        for name in ("top_k", "min_p"):
            if getattr(sampling, name):
                raise UserError(f"{name} {cause}. {remedy}")
        if sampling.top_p < 1:
            log.warning(f"top_p {cause}. {remedy}")
    return sampling


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def noise_key(seed: int, position: int) -> int:
    """Returns the int64 from which the token at this position of an answer is drawn."""
    return _signed(int(seed) + position * _NUMBERS_PER_TOKEN * _INCREMENT)


def _exponential_noise(keys: Tensor, count: int) -> Tensor:
    """Returns (rows, count) random numbers, each of which is a hash of its key and its column."""
    bits = keys[:, None] + torch.arange(count, device=keys.device) * _signed(_INCREMENT)
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * _signed(multiplier)
    uniform = (((bits >> 41) & (2**23 - 1)).float() + 0.5) * 2**-23
    return -uniform.log()


def _draw(weights: Tensor, keys: Tensor) -> Tensor:
    """Draws a column of each row by the Gumbel-max trick: first a block, and then a token in it.

    Two stages need few random numbers. Unlike a search in the cumulative sum, the trick rarely
    changes its choice when rounding changes the weights.
    """
    if padding := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    noise = _exponential_noise(keys, _BLOCK + blocks.shape[1])
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1)
    within = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + (within / noise[:, :_BLOCK]).argmax(1)


def _least_weight(weights: Tensor, sampling: Sampling) -> Tensor:
    """Returns the lowest weight that top-k and top-p keep in each row, as (rows, 1)."""
    if sampling.top_k:
        rising = weights.topk(min(sampling.top_k, weights.shape[1])).values.flip(1)
    elif weights.is_cpu:  # NumPy sorts many times as fast
        rising = torch.from_numpy(np.sort(weights.numpy()))
    else:
        rising = weights.sort().values
    mass = rising.cumsum(1)
    dropped = torch.searchsorted(mass, mass[:, -1:] * max(1 - sampling.top_p, 0), right=True)
    return rising.gather(1, dropped.clamp(max=rising.shape[1] - 1))


def choose(logits: Tensor, keys: Tensor, sampling: Sampling, vocab_size: int | None) -> Tensor:
    """Returns each row's token and its log-probability, as (rows, 2). It overwrites the logits.

    Only the first `vocab_size` tokens are drawn. The log-probability is the one that training
    computes: over the whole head, at the temperature (1 if greedy), and before any filter.
    """
    real = logits[:, :vocab_size]
    if sampling.temperature == 0:
        highest, tokens = real.max(1)
        logits.sub_(highest[:, None])
    else:
        logits.sub_(real.amax(1, keepdim=True)).div_(max(sampling.temperature, _COLDEST))
    weights = real.exp_()  # the most probable token has 1
    log_total = weights.sum(1).log()
    if weights.shape != logits.shape:
        log_total = torch.cat([log_total[:, None], logits[:, vocab_size:]], 1).logsumexp(1)
    if sampling.temperature == 0:
        return torch.stack([tokens.float(), -log_total], 1)

    if sampling.top_k or sampling.top_p < 1:
        weights.masked_fill_(weights < _least_weight(weights, sampling), 0)
    if sampling.min_p:
        weights.masked_fill_(weights < sampling.min_p, 0)
    tokens = _draw(weights, keys).clamp(max=weights.shape[1] - 1)  # a NaN may choose padding
    log_probs = weights.gather(1, tokens[:, None])[:, 0].log() - log_total
    return torch.stack([tokens.float(), log_probs], 1)
