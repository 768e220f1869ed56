"""Generates with a key-value cache, for several prompts at once."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from finetune.files import read_json
from finetune.hub import ModelFiles
from finetune.tokenizer.codec import Codec
from model.batch import Batch
from model.kernels.cache import KeyValueCache

NextTokens = Callable[[Batch, KeyValueCache], list[int]]


def stop_tokens(files: ModelFiles, codec: Codec) -> set[int]:
    path = files.folder / "generation_config.json"
    listed = read_json(path).get("eos_token_id") if path.exists() else None
    return {
        codec.eos,
        codec.stop_token,
        *(listed if isinstance(listed, list) else [] if listed is None else [listed]),
    }


def generate(
    next_tokens: NextTokens,
    prompts: list[list[int]],
    stop: Collection[int],
    limit: int,
    device: torch.device,
    multiple: int = 1,
    static_shapes: bool = False,
) -> Iterator[list[list[int]]]:
    """Yields the answers so far after each token. Finished prompts ride along, so that shapes never change."""
    cache = KeyValueCache(
        sum(map(len, prompts)) + (limit + 1) * (len(prompts) + multiple), device, static_shapes
    )
    answers: list[list[int]] = [[] for _ in prompts]
    fresh, lengths, open_ones = prompts, [0] * len(prompts), set(range(len(prompts)))
    for _ in range(limit):
        rows = [
            (token, lengths[n] + at, n)
            for n, tokens in enumerate(fresh)
            for at, token in enumerate(tokens)
        ]
        ids, positions, owners = torch.tensor(
            rows + [(0, 0, -1)] * (-len(rows) % multiple)
        ).T.contiguous()
        last = torch.tensor([len(tokens) for tokens in fresh]).cumsum(0) - 1
        cache.admit(owners, positions)
        chosen = next_tokens(
            Batch(ids, positions, positions, last, last, torch.ones(len(last))), cache
        )
        lengths = [length + len(tokens) for length, tokens in zip(lengths, fresh, strict=True)]
        fresh = [[token] for token in chosen]
        open_ones -= {n for n, token in enumerate(chosen) if token in stop}
        for n in open_ones:
            answers[n].append(chosen[n])
        yield answers
        if not open_ones:
            return


def pick(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> list[int]:
    if temperature == 0:
        return logits.argmax(-1).tolist()
    logits = logits.cpu()
    probabilities, order = (
        ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1).sort(descending=True)
    )
    kept = probabilities * (probabilities.cumsum(-1) - probabilities < top_p)
    return order.gather(1, torch.multinomial(kept, 1, generator=generator))[:, 0].tolist()
