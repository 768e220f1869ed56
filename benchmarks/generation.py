"""Greedy generation against transformers', in fp32 on the CPU."""

import time

import torch

from benchmarks.common import SMOLLM
from finetune.backends.cpu import CpuRuntime
from finetune.inference.generator import Generator, Sampling, prompt_tokens
from finetune.inference.reference import load_in_transformers
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.tokenizer.conversation import Message

TOKENS = 128
_ROUNDS = 3


def main() -> None:
    saved = SavedModel(SMOLLM, checkpoint=None)
    reference = load_in_transformers(saved.base, torch.float32)
    reference.set_attn_implementation("sdpa")
    engine = load_engine(CpuRuntime(), saved, torch.float32)
    generator = Generator(engine, saved, Sampling(max_tokens=TOKENS))
    prompt = prompt_tokens(saved.codec, [Message("user", "Write a long story about a lighthouse.")])

    def ours() -> list[int]:
        return list(generator.tokens(prompt))[-1]

    def theirs() -> list[int]:
        sequences = reference.generate(torch.tensor([prompt]), max_new_tokens=TOKENS)
        return sequences[0, len(prompt) :].tolist()

    sides = {"shardtune": ours, "transformers": theirs}
    rates = dict.fromkeys(sides, 0.0)
    answers = set()
    for _ in range(_ROUNDS):
        for name, answer in sides.items():
            start = time.perf_counter()
            answers.add(tuple(answer()))
            rates[name] = max(rates[name], TOKENS / (time.perf_counter() - start))
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} tokens/s")
    print(f"same tokens: {len(answers) == 1}")


if __name__ == "__main__":
    main()
