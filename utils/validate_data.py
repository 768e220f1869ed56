"""Checks a config's data without any weights, and shows what is trained. Exits 1 if a record is bad."""

import argparse
import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from finetune import command
from finetune.config.parsing import load_config
from finetune.errors import UserError, log, printable
from utils._arguments import number

if TYPE_CHECKING:
    from finetune.data.dataset import Dataset
    from finetune.tokenizer.codec import Codec


def _show(data: "Dataset", codec: "Codec", count: int) -> None:
    from finetune.data.packing import Part
    from finetune.data.statistics import marked_text

    colour = sys.stdout.isatty()
    print("Trained tokens stand between ⟦ and ⟧.")
    for part in data.train + data.evaluation:
        for row in part.rows[:count]:
            sample = Part(part.source, part.entry, row[None])
            print(
                f"\n--- {printable(sample.places()[0])}: {sample.tokens} tokens, {sample.targets} trained"
            )
            for text, trained in marked_text(codec, *sample.samples()[0]):
                text = f"⟦{printable(text)}⟧" if trained else printable(text)
                print(
                    f"\x1b[{'1;32' if trained else '2'}m{text}\x1b[0m" if colour else text, end=""
                )
            print()
    print()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Config keys can be overridden.", allow_abbrev=False
    )
    parser.add_argument("--train_yaml", type=Path, required=True)
    parser.add_argument(
        "--show", type=number(int, zero=True), default=0, metavar="N", help="samples of each source"
    )
    parser.add_argument(
        "--devices",
        type=number(int),
        help="ranks to count steps for (default: the fewest possible)",
    )
    parser.add_argument("--save_reports", action="store_true", help="write the two files below")
    parser.add_argument("--error_report_txt", type=Path, default=Path("data_errors.txt"))
    parser.add_argument("--train_stats_json", type=Path, default=Path("train_stats.json"))
    parser.add_argument(
        "--create_corrected", action="store_true", help="write the good records to FILE.corrected"
    )
    args, overrides = parser.parse_known_args(arguments)
    config = load_config(args.train_yaml, overrides)

    from finetune.data import reports
    from finetune.data.dataset import Dataset
    from finetune.data.statistics import statistics, summary_lines
    from finetune.hub import locate
    from finetune.parallel.layout import Layout
    from finetune.tokenizer.opening import open_codec, read_template

    layout, files = Layout.of(config, args.devices), locate(config.model_id_or_path)
    codec = open_codec(files, read_template(config.chat_template) if config.chat_template else None)
    data = Dataset.prepare(config, codec, strict=False)
    if args.show:
        _show(data, codec, args.show)
    errors = data.skipped(None)
    try:
        data.check(files, files.vocab_size())
    except UserError as error:
        errors.append(str(error))
    stats = statistics(data, max(layout.data, 1) * config.num_microbatches)
    for line in itertools.chain(errors, summary_lines(stats)):
        log.info(line)
    log.info(
        f"On {layout.world} device(s): {stats['steps']:,} steps of {stats['packs_per_step']} pack(s)."
    )
    for warning in stats["warnings"]:
        log.warning(warning)
    if args.save_reports:
        reports.save_reports(
            data, stats, errors, args.error_report_txt, args.train_stats_json, args.train_yaml
        )
    if args.create_corrected:
        reports.write_corrected(data)
    log.info(f"{len(errors):,} error(s)." if errors else "No errors.")
    return int(bool(errors))


if __name__ == "__main__":
    command.run(main)
