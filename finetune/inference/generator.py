"""A whole model on one device, for generating and verifying."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from finetune.errors import UserError, brief
from finetune.inference.generation import generate, pick
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message, RecordError
from finetune.weights.base import BaseModel
from finetune.weights.merge import Trained, merged
from model.args import LoraArgs
from model.batch import Batch
from model.kernels.cache import KeyValueCache
from model.layers.linear import Adapter
from model.native.transformer import Transformer


def device_named(name: str) -> torch.device:
    name = ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(
            f"Device {brief(name)} can't be used ({brief(error, 100)}). Try cpu or cuda:0."
        ) from error


def load_model(
    base: BaseModel,
    trained: Trained | None,
    device: torch.device,
    dtype: torch.dtype,
    merge: bool = True,
) -> Transformer:
    """Without `merge`, adapters stay beside their weights, as in training."""
    adapters = {}
    with torch.device("meta"):
        model = Transformer(base.args, dtype)
        if trained and not merge:
            for name in trained.adapted:
                linear, parts = model.get_submodule(name), trained.adapter(name)
                lora = LoraArgs(
                    parts["A"].shape[0], trained.recipe.scaling or 0, dora="magnitude" in parts
                )
                linear.lora = Adapter(parts["A"].shape[1], parts["B"].shape[0], lora)
            adapters = {
                name: lazy.to(torch.float32)
                for name, lazy in trained.tensors.items()
                if ".lora." in name
            }
            trained = replace(
                trained, tensors={n: t for n, t in trained.tensors.items() if n not in adapters}
            )
    for name, lazy in (merged(base.tensors, trained, dtype) | adapters).items():
        owner, _, part = name.rpartition(".")
        setattr(
            model.get_submodule(owner),
            part,
            nn.Parameter(lazy.load().to(device), requires_grad=False),
        )
    return model.eval()


def prompt_tokens(codec: Codec, messages: list[Message]) -> list[int]:
    try:
        return codec.prompt(Conversation(messages))
    except (RecordError, UnicodeError) as error:
        raise UserError(
            f"The prompt {brief(messages[-1].content, 40)!r} can't be used: {error}."
        ) from error


@dataclass
class Generator:
    model: Transformer
    codec: Codec
    stop: set[int]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        self.device = next(self.model.parameters()).device
        self.generator = torch.Generator().manual_seed(self.seed)

    @torch.inference_mode()
    def _next(self, batch: Batch, cache: KeyValueCache) -> list[int]:
        logits = self.model(batch.to(self.device), cache, None, True)
        # Rows past the tokenizer's only pad the table.
        return pick(logits[:, : self.codec.size], self.temperature, self.top_p, self.generator)

    def tokens(self, prompt: list[int]) -> Iterator[list[int]]:
        for answers in generate(self._next, [prompt], self.stop, self.max_tokens, self.device):
            yield answers[0]

    def stream(self, messages: list[Message]) -> Iterator[str]:
        """The answer, in pieces that each end on a whole character."""
        shown = text = ""
        for answer in self.tokens(prompt_tokens(self.codec, messages)):
            text = self.codec.decode(answer)
            if not text.endswith("\ufffd"):
                yield text[len(shown) :]
                shown = text
        yield text[len(shown) :]
