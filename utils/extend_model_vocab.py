"""Extends a 32,000-token Mistral model to the v3 tokenizer, or adds your own tokens to a Hugging
Face model.
"""

import argparse
from pathlib import Path

from finetune import command
from finetune.errors import UserError, log
from finetune.files import require_new
from finetune.text_files import DamagedFile, read_text


def _read_tokens(path: Path) -> list[str]:
    try:
        text = read_text(path)
    except (UnicodeError, DamagedFile) as error:
        raise UserError(f"--add_tokens: {path} is not UTF-8. Save it as UTF-8.") from error
    lines = [line.strip() for line in text.splitlines()]
    tokens = list(dict.fromkeys(line for line in lines if line))
    if not tokens:
        raise UserError(f"--add_tokens: {path} is empty. Write one token a line.")
    return tokens


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--original_model_ckpt", required=True, help="a model folder or a hub id")
    parser.add_argument("--extended_model_ckpt", type=Path, required=True, help="a new folder")
    parser.add_argument(
        "--add_tokens", type=Path, metavar="FILE", help="your own tokens, one a line"
    )
    args = parser.parse_args(arguments)
    out = args.extended_model_ckpt
    require_new(out, "--extended_model_ckpt")
    tokens = _read_tokens(args.add_tokens) if args.add_tokens else None

    from finetune.weights.opening import open_base
    from finetune.weights.vocabulary import add_tokens, extend_to_v3

    base = open_base(args.original_model_ckpt)
    if tokens:
        new = add_tokens(base, tokens, out)
    else:
        new = extend_to_v3(base, out)
    log.info(
        f"Wrote {out}, with new tokens {new.start} to {new.stop - 1}. "
        "Train them with lora.train_embeddings: new."
    )


if __name__ == "__main__":
    command.run(main)
