"""Scores the base and each checkpoint side by side, and tests which is better."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from finetune import command
from finetune.backends.launch import on_torchruns_ranks
from finetune.evaluation.options import FUNCTION_KEYS, Options
from utils._arguments import DTYPES, add_processor_flags, add_reading_flags, add_step, number

if TYPE_CHECKING:
    from torch.distributed import Store


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--checkpoint",
        type=Path,
        action="append",
        default=[],
        help="a run folder, a checkpoint or an adapter; may be repeated",
    )
    add_step(parser)
    add("--model", help="a folder or a hub id (default: the checkpoint's base)")
    add("--data", metavar="SOURCE", help="default: the rows that the first run held out")
    add_reading_flags(parser)
    add_processor_flags(parser, arguments)
    add("--seq_len", type=number(int), help="of samples for the loss (default: the longest)")
    add("--answer_regex", metavar="R", help="compare only its last match, or that match's group")
    add(
        "--metric",
        action="append",
        default=[],
        metavar="NAME|FUNCTION",
        help="exact_match, exact_match_ignore_case, f1, rouge_l, chrf, valid_json, "
        "tool_call_accuracy, or file.py:name; may be repeated, and the first decides",
    )
    for key in FUNCTION_KEYS:
        add(
            f"--objective.{key}",
            type=lambda text: [name.strip() for name in text.split(",")],
            action="extend",
            metavar="FUNCTION",
            help="for a GRPO run (default: its own, if you gave them to it)",
        )
    add("--no_base", action="store_true", help="score neither the base nor the baselines")
    add(
        "--max_tokens",
        type=number(int),
        help="default: the run's objective.max_tokens, or about twice each row's reference",
    )
    add("--loss_only", action="store_true", help="generate no answers")
    add("--out", type=Path, metavar="FILE.json", help="default: a new one in RUN_DIR/evaluations")
    add("--device", default="auto")
    add("--dtype", choices=DTYPES, help="default: the run's")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    on_torchruns_ranks(partial(_evaluate, _parse(arguments)))


def _evaluate(args: argparse.Namespace, store: "Store | None") -> int:
    given = {key: getattr(args, f"objective.{key}") for key in FUNCTION_KEYS}
    options = Options(
        model=args.model,
        checkpoints=args.checkpoint,
        step=args.step,
        data=args.data,
        reading=args.reading,
        seq_len=args.seq_len,
        answer_regex=args.answer_regex,
        metrics=args.metric,
        functions={key: names for key, names in given.items() if names},
        no_base=args.no_base,
        max_tokens=args.max_tokens,
        loss_only=args.loss_only,
        out=args.out,
        dtype=args.dtype,
        processor_kwargs=args.processor_kwargs,
    )

    from finetune.backends.detection import start_on_device, usable_device
    from finetune.evaluation.evaluator import evaluate

    runtime = start_on_device(usable_device(args.device), store)
    evaluate(runtime, options)
    runtime.close()
    return 0


if __name__ == "__main__":
    command.run(main)
