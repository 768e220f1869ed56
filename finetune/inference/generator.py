"""Generates answers from a saved model: its context limit, each prompt's seeds, and the text."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch

from finetune.data.checks import context_length
from finetune.engine.engine import Engine
from finetune.errors import NonFinite, UserError, brief
from finetune.inference.losses import FLOAT16_OVERFLOWS
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel
from finetune.inference.scheduler import Completion, Request
from finetune.io.files import read_json
from finetune.io.hub import ModelFiles
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message, RecordError
from finetune.weights.base import BaseModel
from finetune.weights.served import listed_stop_tokens

_ALWAYS_ALLOWED = 256  # generate's default max_tokens, which must suit any model
_UNSTATED_CONTEXT = 2**18
_CHARACTERS_PER_TOKEN = 16  # several times what prose has
_UNFINISHED_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Context:
    tokens: int = _UNSTATED_CONTEXT

    @staticmethod
    def of(base: BaseModel, seq_len: int) -> "Context":
        """Returns the context, which a run's `seq_len` extends unless positions are learned."""
        stated = context_length(base.files) or _UNSTATED_CONTEXT
        return Context(base.backbone.max_positions or max(stated, seq_len))

    @staticmethod
    def of_saved(saved: SavedModel) -> "Context":
        return Context.of(saved.base, saved.longest_sample)

    def require_room_for(self, max_tokens: int | None, key: str = "--max_tokens") -> None:
        """Raises if `max_tokens` exceeds the context. `key` is where the user gave it."""
        if max_tokens is not None and max_tokens > max(self.tokens, _ALWAYS_ALLOWED):
            raise UserError(
                f"{key} is {max_tokens:,}, and the model's context has {self.tokens:,} tokens. "
                "Give no more than that."
            )

    def prompt(self, codec: Codec, prompt: Conversation | str) -> list[int]:
        """Returns the prompt's tokens, or raises RecordError if they don't fit."""
        # A huge text takes minutes and gigabytes to tokenize, so its start is tried first.
        enough = _CHARACTERS_PER_TOKEN * self.tokens
        texts = [prompt] if isinstance(prompt, str) else [turn.content for turn in prompt.messages]
        for text in texts:
            if len(text) > enough and len(codec.text(text[:enough])) > 2 * self.tokens:
                raise self._too_long(f"over {2 * self.tokens:,}")
        tokens = codec.text(prompt) if isinstance(prompt, str) else codec.prompt(prompt)
        if len(tokens) > self.tokens:
            raise self._too_long(f"{len(tokens):,}")
        return tokens

    def _too_long(self, count: str) -> RecordError:
        return RecordError(
            f"the prompt has {count} tokens, and the model's context has {self.tokens:,}. "
            "Shorten it"
        )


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


class Generator:
    """Generates with an engine. Its methods are collectives, and only rank 0 gets the text."""

    def __init__(self, engine: Engine, saved: SavedModel, sampling: Sampling) -> None:
        self.engine = engine
        self.runtime = engine.runtime
        self.saved = saved
        self.sampling = sampling
        self.sampler = Sampler(engine, sampling, self.runtime.from_rank0(self._vocabulary))
        self._times_asked: Counter[bytes] = Counter()

    def _vocabulary(self) -> Vocabulary:
        codec = self.saved.codec
        token_bytes = codec.token_bytes() if self.sampling.stop else ()
        return Vocabulary(stop_tokens(self.saved.base.files, codec), codec.size, token_bytes)

    def _request(self, prompt: np.ndarray, max_tokens: int) -> Request:
        """Seeds each answer by the prompt's tokens, and by how many answers that has had before."""
        digest = hashlib.blake2b(prompt.astype("<i8").tobytes(), digest_size=16).digest()
        first = self._times_asked[digest]
        self._times_asked[digest] += self.sampling.n
        seeds = []
        for number in range(first, first + self.sampling.n):
            named = digest + f"{self.sampling.seed} {number}".encode()
            seeds.append(int.from_bytes(hashlib.blake2b(named, digest_size=8).digest(), "little"))
        return Request(prompt, max_tokens, seeds)

    def _require_finite(self, completions: Iterable[Completion]) -> None:
        log_probs = (log_prob for each in completions for log_prob in each.log_probs)
        if self.engine.blueprint.dtype == torch.float16 and not all(map(math.isfinite, log_probs)):
            raise NonFinite(FLOAT16_OVERFLOWS)

    def answer_all(
        self, prompts: Sequence[np.ndarray], done: int = 0, limits: Sequence[int] = ()
    ) -> Iterator[list[list[Completion]]]:
        """Yields the `n` answers to each prompt after the first `done`, in order and in batches.

        Only rank 0 needs the prompts. `limits` gives each prompt a max_tokens of its own.
        """
        if not self.runtime.from_rank0(lambda: len(prompts) > done):
            return
        limits = limits or [self.sampling.max_tokens] * len(prompts)
        requests = map(self._request, prompts, limits)
        for batch in self.sampler.answer_all(islice(requests, done, None)):
            self._require_finite(completion for group in batch for completion in group)
            yield batch

    def text(self, completion: Completion, continues: np.ndarray | None = None) -> str:
        """Returns an answer without its stop token, and up to its first stop text.

        An answer that `continues` a plain text's tokens keeps the space that it starts with.
        """
        before = [] if continues is None else continues.tolist()
        text = self.saved.codec.decode_after(before, completion.content)
        starts = [text.find(stop) for stop in self.sampling.stop if stop in text]
        return text[: min(starts, default=None)]

    def stream(self, messages: list[Message]) -> Iterator[str]:
        """Yields one answer's text, in pieces that each end on a complete character."""
        saved = self.saved
        sampler = self.sampler
        prompt = self.runtime.from_rank0(
            lambda: prompt_tokens(saved.codec, messages, Context.of_saved(saved))
        )
        request = self._request(np.array(prompt), self.sampling.max_tokens)
        request = replace(request, seeds=request.seeds[:1])
        held_back = max(map(len, self.sampling.stop), default=1) - 1  # it may begin a stop text
        completion = Completion()
        shown = 0
        sampler.prepare_images([request])
        with sampler.opened():
            if self.runtime.rank == 0 or sampler.has_same_rows:
                ((row,),) = sampler.add([request])
                completion = row.completion
            while sampler.is_busy():
                sampler.advance()
                self._require_finite([completion])
                if self.runtime.rank > 0:
                    continue
                text = self.text(completion)
                end = len(text)
                if not completion.finish_reason:
                    end = max(len(text.rstrip(_UNFINISHED_CHARACTER)) - held_back, shown)
                yield text[shown:end]
                shown = end
