"""Answers prompts or a file's records, or chats, from a base with or without a checkpoint."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from finetune import command
from finetune.backends.launch import on_torchruns_ranks
from finetune.errors import UserError, printable
from finetune.io.image_sources import ImageSource
from finetune.tokenizer.conversation import Message
from utils._arguments import DTYPES, add_processor_flags, add_reading_flags, add_step, number

if TYPE_CHECKING:
    from torch.distributed import Store

    from finetune.backends.runtime import Runtime
    from finetune.inference.generator import Generator
    from finetune.inference.saved_model import SavedModel

_BASE = "base:  "
_TUNED = "tuned: "
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "n", "seed")


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a folder or a hub id (default: the checkpoint's base)")
    add("--checkpoint", type=Path, help="a checkpoint, an adapter, or a run folder")
    add_step(parser)
    add("--input", metavar="SOURCE", help="records to answer, in any form that training reads")
    add("--output", type=Path, metavar="FILE.jsonl", help="for those; the same command resumes it")
    add_reading_flags(parser)
    add("--prompt", action="append", help="may be repeated; without it, chats on standard input")
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="for each prompt, or a chat's first; may be repeated, and <image> places it",
    )
    add_processor_flags(parser, arguments)
    add("--system", help="a system prompt (default: the run's constant one)")
    add("--compare", action="store_true", help="show the base model's answer too")
    add("--max_tokens", type=number(int), default=256)
    add("--temperature", type=number(float, zero=True), default=0.0, help="0 is greedy")
    add("--top_p", type=number(float), default=1.0)
    add("--top_k", type=number(int, zero=True), default=0, help="0 keeps every token")
    add("--min_p", type=number(float, zero=True), default=0.0, help="as a share of the top token's")
    add("--stop", action="append", metavar="TEXT", help="ends an answer; may be repeated")
    add("--n", type=number(int), default=1, help="how many answers each prompt gets")
    add("--seed", type=number(int, zero=True), default=0)
    add("--quantize", choices=("int8", "nf4", "fp8"), help="default: as the run was trained")
    add("--device", default="auto")
    add(
        "--dtype",
        choices=DTYPES,
        help="default: float32 on the CPU, else the model's own, or the GPU's",
    )
    args = parser.parse_args(arguments)
    if args.compare and not args.checkpoint:
        raise UserError("--compare needs --checkpoint.")
    if bool(args.input) != bool(args.output):
        raise UserError("--input and --output go together. Give both.")
    if args.input and (args.prompt or args.compare):
        raise UserError(
            "--input takes the place of --prompt and --compare. "
            "To compare answers to a file, use `finetune evaluate`."
        )
    if args.input and args.image:
        raise UserError("--image goes with --prompt or a chat. Records name their own images.")
    if args.reading and not args.input:
        raise UserError("--columns needs --input, and so do the other flags for reading.")
    if args.n > 1 and not (args.prompt or args.input):
        raise UserError("--n needs --prompt or --input, since a chat goes on from one answer.")
    return args


def main(arguments: list[str] | None = None) -> None:
    on_torchruns_ranks(partial(_generate, _parse(arguments)))


def _generate(args: argparse.Namespace, store: "Store | None") -> int:
    from finetune.backends.detection import start_on_device, usable_device
    from finetune.config.flags import with_line_breaks
    from finetune.inference import saved_model
    from finetune.inference.answer_file import FileJob, answer_file
    from finetune.inference.generator import Generator
    from finetune.inference.sampling import sampling_from

    runtime = start_on_device(usable_device(args.device), store)
    stop = list(map(with_line_breaks, args.stop or ()))
    sampling = sampling_from(stop, **{name: getattr(args, name) for name in _SAMPLING})
    saved = saved_model.SavedModel(
        args.model, args.checkpoint, args.step, args.quantize, args.processor_kwargs
    )
    with saved_model.advice_if_out_of_memory(saved_model.GENERATION_MEMORY_ADVICE):
        if args.input:
            job = FileJob(args.input, args.output, args.reading, args.system)
            answer_file(runtime, saved, job, sampling, args.dtype)
        else:
            opening, images = runtime.from_rank0(lambda: _checked_opening(args, saved))
            dtype = saved_model.default_dtype(runtime, saved, args.dtype)
            engine = saved_model.load_engine(runtime, saved, dtype, merge=not args.compare)
            labels = (_BASE, _TUNED) if args.compare else ("",)
            # They share the engine, and each has its own random numbers.
            generators = {label: Generator(engine, saved, sampling) for label in labels}
            _converse(args, runtime, generators, opening, images)
    runtime.close()
    return 0


def _checked_opening(
    args: argparse.Namespace, saved: "SavedModel"
) -> tuple[list[Message], list[ImageSource]]:
    """Returns the messages before each prompt, and its images, if the prompts can be answered."""
    from finetune.inference.generator import Context, prompt_tokens
    from finetune.inference.new_data import opening_messages
    from finetune.inference.typed_prompts import checked_images, typed_message

    images = checked_images(args.image, "--image")
    context = Context.of_saved(saved)
    context.require_room_for(args.max_tokens)
    opening = opening_messages(saved, args.system)
    if images:
        saved.require_vision()
    for prompt in args.prompt or ([""] if images else []):
        prompt_tokens(saved.codec, [*opening, typed_message(prompt, images)], context)
    return opening, images


def _converse(
    args: argparse.Namespace,
    runtime: "Runtime",
    generators: dict[str, "Generator"],
    opening: list[Message],
    images: list[ImageSource],
) -> None:
    """Answers each prompt with each generator. Their keys are the labels that are shown."""
    from finetune.inference.saved_model import as_base_model
    from finetune.inference.typed_prompts import typed_message

    histories = dict.fromkeys(generators, opening)
    is_chat = not args.prompt
    prompts = _typed_lines() if is_chat else iter(args.prompt)
    repeats_prompts = not is_chat and (args.compare or len(args.prompt) > 1)
    while (prompt := runtime.from_rank0(lambda: next(prompts, None))) is not None:
        if repeats_prompts:
            _show(runtime, f"> {printable(prompt)}\n")
        message = typed_message(prompt, images)
        if is_chat:  # whose history has them from now on
            images = []
        for label, generator in generators.items():
            asked = [*histories[label], message]
            is_base = args.compare and label != _TUNED
            with as_base_model(generator.engine, generator.saved) if is_base else nullcontext():
                if args.n > 1:
                    _show_answers(generator, asked, label)
                    continue
                answer = _answer(generator, asked, label)
            if is_chat:  # a template may refuse an empty turn
                histories[label] = [*asked, Message("assistant", answer or " ")]


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _answer(generator: "Generator", messages: list[Message], label: str) -> str:
    """Returns the answer, and prints it as it is generated."""
    runtime = generator.runtime
    _show(runtime, label)
    answer = ""
    for piece in generator.stream(messages):
        answer += piece
        _show(runtime, printable(piece).replace("\n", "\n" + " " * len(label)))
    _show(runtime, "\n")
    return answer


def _show_answers(generator: "Generator", messages: list[Message], label: str) -> None:
    """Prints several answers under their numbers. They share one pass over the prompt."""
    import numpy as np

    from finetune.inference.generator import Context, prompt_tokens

    runtime = generator.runtime
    saved = generator.saved
    prompt = runtime.from_rank0(
        lambda: prompt_tokens(saved.codec, messages, Context.of_saved(saved))
    )
    ((completions,),) = generator.answer_all([np.array(prompt)])
    for count, completion in enumerate(completions if runtime.rank == 0 else (), 1):
        heading = f"{label}[{count}] "
        text = printable(generator.text(completion)).replace("\n", "\n" + " " * len(heading))
        _show(runtime, f"{heading}{text}\n")


def _show(runtime: "Runtime", text: str) -> None:
    if runtime.rank == 0:
        print(text, end="", flush=True)


if __name__ == "__main__":
    command.run(main)
