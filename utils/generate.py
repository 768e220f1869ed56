"""Answers a prompt, or chats, from a base model with or without a checkpoint."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from finetune import command
from finetune.backends.launch import on_torchruns_ranks
from finetune.errors import UserError, printable
from finetune.tokenizer.conversation import Message
from utils._arguments import DTYPES, number

if TYPE_CHECKING:
    from torch.distributed import Store

    from finetune.backends.runtime import Runtime
    from finetune.inference.generator import Generator


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a folder or a hub id (default: the checkpoint's base)")
    add("--checkpoint", type=Path, help="a checkpoint, an adapter, or a run folder for its newest")
    add("--prompt", action="append", help="may be repeated; without it, chats on standard input")
    add("--system", help="a system prompt")
    add("--compare", action="store_true", help="show the base model's answer too")
    add("--max_tokens", type=number(int), default=256)
    add("--temperature", type=number(float, zero=True), default=0.0, help="0 is greedy")
    add("--top_p", type=number(float), default=1.0)
    add("--seed", type=number(int, zero=True), default=0)
    add("--device", default="auto")
    add("--dtype", choices=DTYPES, help="default: float32 on the CPU, else the model's own")
    args = parser.parse_args(arguments)
    if args.compare and not args.checkpoint:
        raise UserError("--compare needs --checkpoint.")
    return args


def main(arguments: list[str] | None = None) -> None:
    on_torchruns_ranks(partial(_generate, _parse(arguments)))


def _generate(args: argparse.Namespace, store: "Store | None") -> int:
    from finetune.backends.detection import start_on_device, usable_device

    runtime = start_on_device(usable_device(args.device), store)
    generators = _load(args, runtime)
    opening = [Message("system", args.system)] if args.system else []
    histories = dict.fromkeys(generators, opening)
    is_chat = not args.prompt
    prompts = _typed_lines() if is_chat else iter(args.prompt)
    repeats_prompts = not is_chat and (args.compare or len(args.prompt) > 1)
    while (prompt := runtime.from_rank0(lambda: next(prompts, None))) is not None:
        if repeats_prompts:
            _show(runtime, f"> {printable(prompt)}\n")
        for label, generator in generators.items():
            asked = [*histories[label], Message("user", prompt)]
            answer = _answer(generator, asked, label)
            if is_chat:  # a template may refuse an empty turn
                histories[label] = [*asked, Message("assistant", answer or " ")]
    runtime.close()
    return 0


def _load(args: argparse.Namespace, runtime: "Runtime") -> dict[str, "Generator"]:
    """By the label that their answers get."""
    from finetune.inference.generator import Generator, Sampling
    from finetune.inference.saved_model import SavedModel, load_engine

    saved = SavedModel(args.model, args.checkpoint)
    dtype = runtime.backend.dtype(args.dtype or "auto")
    if args.dtype is None and dtype.itemsize == 2:  # of the 16-bit kinds, the model's own is best
        dtype = runtime.from_rank0(lambda: saved.base.dtype)
    sampling = Sampling(args.max_tokens, args.temperature, args.top_p, args.seed)
    is_tuned = {"base:  ": False, "tuned: ": True} if args.compare else {"": True}
    generators = {}
    for label, tuned in is_tuned.items():
        engine = load_engine(runtime, saved, dtype, tuned=tuned)
        generators[label] = Generator(engine, saved, sampling)
    return generators


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _answer(generator: "Generator", messages: list[Message], label: str) -> str:
    """Shows it as it comes."""
    runtime = generator.runtime
    _show(runtime, label)
    answer = ""
    for piece in generator.stream(messages):
        answer += piece
        _show(runtime, printable(piece).replace("\n", "\n" + " " * len(label)))
    _show(runtime, "\n")
    return answer


def _show(runtime: "Runtime", text: str) -> None:
    if runtime.rank == 0:
        print(text, end="", flush=True)


if __name__ == "__main__":
    command.run(main)
