"""Gives a model more tokens: learned from a corpus, listed in a file, or those of Mistral's v3."""

import argparse
import shlex
from pathlib import Path

from finetune import command
from finetune.errors import UserError, log
from finetune.io.files import require_new
from finetune.io.stores import without_credentials
from finetune.vocab.token_file import read_tokens
from utils._arguments import add_reading_flags, number


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--original_model_ckpt", required=True, help="a model folder or a hub id")
    add("--extended_model_ckpt", type=Path, required=True, help="a new folder")
    add("--add_tokens", type=Path, metavar="FILE", help="your own tokens, one a line")
    add("--from_data", metavar="SOURCE", help="a corpus to learn tokens from")
    add("--new_tokens", type=number(int), metavar="N", help="how many to learn")
    add("--all_scripts", action="store_true", help="also learn Latin words beside another script")
    add_reading_flags(parser)
    add(
        "--init",
        choices=("pieces", "mean"),
        help="what a new row starts from (default: pieces for learned tokens, else mean)",
    )
    return parser.parse_args(arguments)


def _check(args: argparse.Namespace) -> None:
    learns = args.from_data is not None
    if learns and args.add_tokens:
        raise UserError("Give --from_data or --add_tokens. For both, extend the model twice.")
    if learns and not args.new_tokens:
        raise UserError("--from_data needs --new_tokens N, such as 2000.")
    if not learns and (args.new_tokens or args.reading or args.all_scripts):
        raise UserError(
            "--new_tokens, --columns, the --data flags and --all_scripts need --from_data."
        )
    if args.init == "pieces" and not learns and not args.add_tokens:
        raise UserError("--init pieces needs --from_data or --add_tokens.")
    require_new(args.extended_model_ckpt, "--extended_model_ckpt")


def main(arguments: list[str] | None = None) -> None:
    args = _parse(arguments)
    _check(args)
    out = args.extended_model_ckpt
    tokens = read_tokens(args.add_tokens) if args.add_tokens else None

    from finetune.config.parsing import data_config_with
    from finetune.config.request import as_arguments
    from finetune.data.sources.source import sources_in
    from finetune.vocab.extension import add_tokens, extend_to_v3, learn_tokens
    from finetune.weights.opening import open_base

    sources = None
    if args.from_data is not None:
        sources = sources_in("--from_data", args.from_data, data_config_with({}, args.reading))
    base = open_base(args.original_model_ckpt)
    next_step = "A run on this model trains their rows."
    if sources:
        init = args.init or "pieces"
        new = learn_tokens(base, sources, args.new_tokens, out, init, args.all_scripts)
        data = without_credentials(args.from_data)
        train = ["finetune", "train", "--model", str(out), "--data", data]
        next_step = f"To train them: {shlex.join([*train, *as_arguments(args.reading)])}"
    elif tokens:
        new = add_tokens(base, tokens, out, args.init or "mean")
    else:
        new = extend_to_v3(base, out)
    log.info(f"Wrote {out}, with new tokens {new.start} to {new.stop - 1}. {next_step}")


if __name__ == "__main__":
    command.run(main)
