"""Holds prompts and answers to the model's context, before any weights are loaded."""

from dataclasses import dataclass

from finetune.data.checks import context_length
from finetune.errors import UserError
from finetune.inference.saved_model import SavedModel
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, RecordError
from finetune.weights.base import BaseModel

_ALWAYS_ALLOWED = 256  # generate's default max_tokens, which must suit any model
_UNSTATED_CONTEXT = 2**18
_CHARACTERS_A_TOKEN = 16  # several times what prose has


@dataclass(frozen=True)
class Context:
    tokens: int = _UNSTATED_CONTEXT

    @staticmethod
    def of(base: BaseModel, seq_len: int) -> "Context":
        """A run's `seq_len` may extend the context, unless the model has a table of positions."""
        stated = context_length(base.files) or _UNSTATED_CONTEXT
        return Context(base.backbone.max_positions or max(stated, seq_len))

    @staticmethod
    def of_saved(saved: SavedModel) -> "Context":
        return Context.of(saved.base, saved.run.facts["config"]["seq_len"] if saved.run else 0)

    def require_room_for(self, max_tokens: int | None, key: str = "--max_tokens") -> None:
        """`key` is where the user gave the limit."""
        if max_tokens is not None and max_tokens > max(self.tokens, _ALWAYS_ALLOWED):
            raise UserError(
                f"{key} is {max_tokens:,}, and the model's context has {self.tokens:,} tokens. "
                "Give no more than that."
            )

    def prompt(self, codec: Codec, asked: Conversation | str) -> list[int]:
        """Returns the prompt's tokens, or raises RecordError if they don't fit."""
        # A huge text takes minutes and gigabytes to tokenize, so its start is tried first.
        enough = _CHARACTERS_A_TOKEN * self.tokens
        texts = [asked] if isinstance(asked, str) else [own.content for own in asked.messages]
        for text in texts:
            if len(text) > enough and len(codec.text(text[:enough])) > 2 * self.tokens:
                raise self._too_long(f"over {2 * self.tokens:,}")
        tokens = codec.text(asked) if isinstance(asked, str) else codec.prompt(asked)
        if len(tokens) > self.tokens:
            raise self._too_long(f"{len(tokens):,}")
        return tokens

    def _too_long(self, count: str) -> RecordError:
        return RecordError(
            f"the prompt has {count} tokens, and the model's context has {self.tokens:,}. "
            "Shorten it"
        )
