"""Answers conversations in text."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.files import read_json
from finetune.hub import ModelFiles
from finetune.inference.generation import generate, likeliest, sample
from finetune.inference.saved_model import SavedModel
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


def prompt_tokens(codec: Codec, messages: list[Message]) -> list[int]:
    try:
        return codec.prompt(Conversation(messages))
    except (RecordError, UnicodeError) as error:
        prompt = brief(messages[-1].content, 40)
        raise UserError(f"The prompt {prompt!r} can't be used: {error}.") from error


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0  # greedy
    top_p: float = 1.0
    seed: int = 0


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

    def _pick(self, logits: Tensor) -> Tensor:
        logits = logits[:, : self.vocab_size]  # rows past the tokenizer's only pad the table
        if self.sampling.temperature == 0:
            return likeliest(logits)
        tokens = sample(logits, self.sampling.temperature, self.sampling.top_p, self.random)
        return self.runtime.device.upload(tokens)

    def tokens(self, prompt: list[int]) -> Iterator[list[int]]:
        """The answer so far, after each token."""
        limit = self.sampling.max_tokens
        for answers in generate(self.engine, [prompt], self.stop, limit, self._pick):
            yield answers[0]

    def stream(self, messages: list[Message]) -> Iterator[str]:
        """The answer, in pieces that each end on a whole character."""
        prompt = self.runtime.from_rank0(lambda: prompt_tokens(self.saved.codec, messages))
        shown = ""
        text = ""
        for answer in self.tokens(prompt):
            if self.runtime.rank == 0:
                text = self.saved.codec.decode(answer)
            if not text.endswith(_UNFINISHED_CHARACTER):
                yield text[len(shown) :]
                shown = text
        yield text[len(shown) :]
