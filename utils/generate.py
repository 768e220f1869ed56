"""Answers a prompt, or chats, from a base model with or without a checkpoint."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from finetune import command
from finetune.errors import UserError, printable
from utils._arguments import DTYPES, number


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or a hub id (default: the checkpoint's base)")
    parser.add_argument(
        "--checkpoint", type=Path, help="a checkpoint, an adapter, or a run folder for its newest"
    )
    parser.add_argument(
        "--prompt", action="append", help="may be repeated; without it, chats on standard input"
    )
    parser.add_argument("--system", help="a system prompt")
    parser.add_argument("--compare", action="store_true", help="show the base model's answer too")
    parser.add_argument("--max_tokens", type=number(int), default=256)
    parser.add_argument(
        "--temperature", type=number(float, zero=True), default=0.0, help="0 is greedy"
    )
    parser.add_argument("--top_p", type=number(float), default=1.0)
    parser.add_argument("--seed", type=number(int, zero=True), default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="default: float32 on the CPU, else the model's own"
    )
    args = parser.parse_args(arguments)
    if args.compare and not args.checkpoint:
        raise UserError("--compare needs --checkpoint.")
    return args


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def main(arguments: list[str] | None = None) -> None:
    args = _parse(arguments)

    import torch

    from finetune.inference.generation import stop_tokens
    from finetune.inference.generator import Generator, device_named, load_model
    from finetune.tokenizer.conversation import Message
    from finetune.tokenizer.opening import open_codec
    from finetune.weights.trained import open_model

    device = device_named(args.device)
    base, trained = open_model(args.model, args.checkpoint)
    dtype = (
        getattr(torch, args.dtype)
        if args.dtype
        else torch.float32
        if device.type == "cpu"
        else base.dtype
    )
    codec = open_codec(base.files, trained.recipe.chat_template if trained else None)
    sampling = (
        stop_tokens(base.files, codec),
        args.max_tokens,
        args.temperature,
        args.top_p,
        args.seed,
    )
    variants = {"base:  ": None, "tuned: ": trained} if args.compare else {"": trained}
    generators = {
        label: Generator(load_model(base, t, device, dtype), codec, *sampling)
        for label, t in variants.items()
    }
    opening = [Message("system", args.system)] if args.system else []
    histories = {label: list(opening) for label in generators}
    for prompt in args.prompt or _typed_lines():
        if args.prompt and (args.compare or len(args.prompt) > 1):
            print(f"> {printable(prompt)}")
        for label, generator in generators.items():
            asked, answer = (
                [*(opening if args.prompt else histories[label]), Message("user", prompt)],
                "",
            )
            print(label, end="")
            for piece in generator.stream(asked):
                answer += piece
                print(printable(piece).replace("\n", "\n" + " " * len(label)), end="", flush=True)
            print()
            histories[label] = [*asked, Message("assistant", answer or " ")]


if __name__ == "__main__":
    command.run(main)
