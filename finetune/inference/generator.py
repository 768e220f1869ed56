"""Answers conversations in text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finetune.data.packing import scramble
from finetune.errors import NonFinite, UserError, brief
from finetune.files import read_json
from finetune.hub import ModelFiles
from finetune.inference.context import Context
from finetune.inference.generation import Answers, generate, generate_apart, likeliest, sample
from finetune.inference.saved_model import SavedModel
from finetune.inference.windows import state_bytes, windows
from finetune.parallel.engine import Engine
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message, RecordError
from finetune.weights.formats.hf import listed_stop_tokens

_UNFINISHED_CHARACTER = "\ufffd"


def stop_tokens(files: ModelFiles, codec: Codec) -> set[int]:
    tokens = {codec.eos, codec.stop_token}
    path = files.folder / "generation_config.json"
    if path.exists():
        tokens.update(listed_stop_tokens(read_json(path)))
    return tokens


def prompt_tokens(
    codec: Codec, messages: list[Message], context: Context | None = None
) -> list[int]:
    try:
        return (context or Context()).prompt(codec, Conversation(messages))
    except (RecordError, UnicodeError) as error:
        prompt = brief(messages[-1].content, 40)
        raise UserError(f"The prompt {prompt!r} can't be used: {error}.") from error


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0  # greedy
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or self.top_p <= 0 or self.temperature < 0 or self.seed < 0:
            raise UserError(
                "max_tokens and top_p should be above 0, and temperature and seed at least 0."
            )


class Generator:
    """Every rank makes the same calls. Only rank 0 has the tokenizer, and so only it gets text."""

    def __init__(self, engine: Engine, saved: SavedModel, sampling: Sampling) -> None:
        self.engine = engine
        self.runtime = engine.runtime
        self.saved = saved
        self.sampling = sampling
        self.random = torch.Generator().manual_seed(sampling.seed)
        self.stop = self.runtime.from_rank0(lambda: stop_tokens(saved.base.files, saved.codec))
        self.vocab_size = self.runtime.from_rank0(lambda: saved.codec.size)

    def _pick(self, draws: list[torch.Generator], logits: Tensor, prompts: list[int]) -> Tensor:
        """Each prompt has its own `draws`."""
        logits = logits[:, : self.vocab_size]  # rows past the tokenizer's only pad the table
        if self.engine.blueprint.dtype == torch.float16 and not logits.amax().isfinite():
            raise NonFinite(
                "This model's activations overflow float16. Give --dtype bfloat16 or float32."
            )
        sampling = self.sampling
        if sampling.temperature == 0:
            return likeliest(logits)
        tokens = [
            sample(row[None], sampling.temperature, sampling.top_p, draws[number])
            for row, number in zip(logits.cpu(), prompts, strict=True)
        ]
        return self.runtime.device.upload(torch.cat(tokens))

    def tokens(self, prompt: list[int]) -> Iterator[list[int]]:
        """The answer so far, after each token."""
        pick = partial(self._pick, [self.random])
        for answers in generate(self.engine, [prompt], self.stop, self.sampling.max_tokens, pick):
            yield answers[0]

    def answer_all(
        self, prompts: Sequence[np.ndarray], done: int = 0, limits: Sequence[int] = ()
    ) -> Iterator[Answers]:
        """Those after the first `done`, some at a time. Only rank 0 needs to have the prompts.

        A sampled answer depends on the seed and on its prompt's number, not on its neighbours.
        `limits` gives each prompt a max_tokens of its own.
        """
        left = prompts[done:]
        limits = limits[done:] or [self.sampling.max_tokens] * len(left)
        groups = (
            ([left[n].tolist() for n in numbers], [limits[n] for n in numbers])
            for numbers in windows(self.engine, left, limits, state_bytes(self.engine))
        )
        while group := self.runtime.from_rank0(lambda: next(groups, None)):
            own_prompts, own_limits = group
            seeds = scramble(done + np.arange(len(own_prompts)), self.sampling.seed)
            draws = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
            pick = partial(self._pick, draws)
            yield generate_apart(self.engine, own_prompts, self.stop, own_limits, pick)
            done += len(own_prompts)

    def stream(self, messages: list[Message]) -> Iterator[str]:
        """The answer, in pieces that each end on a whole character."""
        saved = self.saved
        prompt = self.runtime.from_rank0(
            lambda: prompt_tokens(saved.codec, messages, Context.of_saved(saved))
        )
        shown = ""
        text = ""
        for answer in self.tokens(prompt):
            if self.runtime.rank == 0:
                text = saved.codec.decode(answer)
            if not text.endswith(_UNFINISHED_CHARACTER):
                yield text[len(shown) :]
                shown = text
        yield text[len(shown) :]
