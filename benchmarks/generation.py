"""Greedy generation against transformers', in fp32 on the CPU."""

import time

import torch

from benchmarks.common import SMOLLM
from finetune.inference.generator import Generator, load_model, prompt_tokens
from finetune.inference.verify import load_reference
from finetune.tokenizer.conversation import Message
from finetune.tokenizer.opening import open_codec
from finetune.weights.native import NativeModel

TOKENS = 128


def main() -> None:
    base = NativeModel.open(SMOLLM)
    codec, reference = open_codec(base.files), load_reference(base, torch.float32)
    reference.set_attn_implementation("sdpa")
    generator = Generator(
        load_model(base, None, torch.device("cpu"), torch.float32), codec, {codec.eos}, TOKENS
    )
    prompt = prompt_tokens(codec, [Message("user", "Write a long story about a lighthouse.")])
    sides = {
        "shardtune": lambda: list(generator.tokens(prompt))[-1],
        "transformers": lambda: reference.generate(torch.tensor([prompt]), max_new_tokens=TOKENS)[
            0, len(prompt) :
        ].tolist(),
    }
    rates, answers = dict.fromkeys(sides, 0.0), set()
    for name in [*sides] * 3:
        start = time.perf_counter()
        answers.add(tuple(sides[name]()))
        rates[name] = max(rates[name], TOKENS / (time.perf_counter() - start))
    print(
        *(f"{name}: {rate:.1f} tokens/s" for name, rate in rates.items()),
        f"same tokens: {len(answers) == 1}",
        sep="\n",
    )


if __name__ == "__main__":
    main()
