"""Greedy generation against transformers', in fp32 on the CPU."""

import argparse
import random
import time
from typing import Any

import numpy as np
import torch

from benchmarks.common import SMOLLM
from benchmarks.workloads import problem
from finetune.backends.cpu import CpuRuntime
from finetune.inference.generator import Generator, Sampling, prompt_tokens
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Message
from finetune.weights.opening import load_in_transformers

_PROMPTS = 64
_SHARED_TOKENS = 1000


def _cases(codec: Codec) -> dict[str, tuple[list[list[int]], int]]:
    """Each has its prompts, and the longest answer."""
    rng = random.Random(0)
    story = prompt_tokens(codec, [Message("user", "Write a long story about a lighthouse.")])
    questions = [Message("user", problem(rng)[0]) for _ in range(_PROMPTS)]
    examples = "\n\n".join("\n".join(problem(rng)) for _ in range(20))
    system = Message("system", codec.decode(codec.text(examples)[:_SHARED_TOKENS]))
    return {
        "one": ([story], 128),
        "batch": ([prompt_tokens(codec, [question]) for question in questions], 32),
        "shared": ([prompt_tokens(codec, [system, question]) for question in questions], 32),
    }


def _theirs(model: Any, prompts: list[list[int]], limit: int, stop: set[int]) -> list[list[int]]:
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    sequences = model.generate(ids, attention_mask=mask, max_new_tokens=limit, do_sample=False)
    answers = []
    for row in sequences[:, longest:].tolist():
        answers.append(row[: next((at for at, token in enumerate(row) if token in stop), None)])
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("one", "batch", "shared"))
    only = parser.parse_args().only
    saved = SavedModel(SMOLLM, checkpoint=None)
    reference = load_in_transformers(saved.base, torch.float32)
    reference.set_attn_implementation("sdpa")
    engine = load_engine(CpuRuntime(), saved, torch.float32)
    for name, (prompts, limit) in _cases(saved.codec).items():
        if only and name not in only:
            continue
        generator = Generator(engine, saved, Sampling(limit))
        list(generator.tokens(prompts[0][:8]))  # both sides' first call is slow
        _theirs(reference, [prompts[0][:8]], 4, generator.stop)
        start = time.perf_counter()
        groups = generator.answer_all([np.array(prompt) for prompt in prompts])
        ours = [answer for answers in groups for answer in answers]
        middle = time.perf_counter()
        theirs = _theirs(reference, prompts, limit, generator.stop)
        end = time.perf_counter()
        same = sum(own == other for own, other in zip(ours, theirs, strict=True))
        print(
            f"{name}: {middle - start:.1f} s, transformers {end - middle:.1f} s, "
            f"{(end - middle) / (middle - start):.2f} times ours; "
            f"{same} of {len(prompts)} answers are the same",
            flush=True,
        )


if __name__ == "__main__":
    main()
