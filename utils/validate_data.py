"""Checks a config's data without any weights, and shows what is trained.

Exits 1 if a record is bad.
"""

import argparse
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune import command
from finetune.config.parsing import load_config
from finetune.errors import BadData, Failure, UserError, log
from utils._arguments import number

if TYPE_CHECKING:
    from finetune.data.dataset import Dataset
    from finetune.parallel.layout import Layout
    from finetune.weights.base import BaseModel
    from finetune.weights.vision import Vision


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Config keys can be overridden.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--train_yaml", type=Path, required=True)
    add(
        "--show", type=number(int, zero=True), default=0, metavar="N", help="samples of each source"
    )
    add(
        "--devices",
        type=number(int),
        help="ranks to count steps for (default: the fewest possible)",
    )
    add("--json", action="store_true", help="print the result as one JSON object")
    add("--save_reports", action="store_true", help="write the two files below")
    add("--error_report_txt", type=Path, default=Path("data_errors.txt"))
    add("--train_stats_json", type=Path, default=Path("train_stats.json"))
    add("--create_corrected", action="store_true", help="write the good records to FILE.corrected")
    return parser


def _count_computed_tokens(
    data: "Dataset",
    base: "BaseModel",
    vision: "Vision | None",
    layout: "Layout",
    stats: dict[str, Any],
) -> None:
    """Adds to `stats` the tokens that a run on this machine would compute, and its warnings."""
    from finetune.backends import detection
    from finetune.objectives import objective_for
    from finetune.planning.images import ImageLoad
    from finetune.planning.planner import blueprint_for, make_plan
    from finetune.planning.workload import LONG_FORECAST, fit_to_data, remarks

    config = data.config
    backend = detection.backend_to_plan_for(config.device, memory_is_given=False)
    capacity = math.inf  # for a device that this machine lacks
    with suppress(UserError):
        capacity = detection.typical_capacity(backend, layout.world)
    dtype = backend.dtype(config.dtype)
    images = ImageLoad.of(data, base, dtype, vision) if vision else None
    blueprint = blueprint_for(config, base, dtype)
    plan = make_plan(config, blueprint, layout, backend, capacity, images=images)
    workload = fit_to_data(data, plan, capacity, objective_for(config), LONG_FORECAST)
    log.info(workload.summary())
    stats["computed_tokens"] = workload.computed_tokens
    stats["warnings"] += remarks(data, plan, workload)


def main(arguments: list[str] | None = None) -> int:
    args, overrides = _parser().parse_known_args(arguments)
    if args.json:
        return command.print_as_json(lambda: _validate(args, overrides))
    return 0 if _validate(args, overrides)["ok"] else 1


def _validate(args: argparse.Namespace, overrides: list[str]) -> dict[str, Any]:
    config = load_config(args.train_yaml, overrides)

    from finetune.data.columns import first_records
    from finetune.data.sources.source import sources_of
    from finetune.io.hub import locate

    # A wrong name, or a file that can't be read, is reported before torch takes seconds to import.
    locate(config.model_id_or_path)
    sources = sources_of(config.data, with_eval=True)
    for source in sources:
        first_records(source.files[0], source.mapping)

    from finetune.autoconfig.defaults import data_with_defaults, opened_as_a_run
    from finetune.backends import detection
    from finetune.data import inspection
    from finetune.data.checks import check_all_is_used, data_files, skipped_records
    from finetune.data.diagnostics import statistics, step_size, summary_lines
    from finetune.objectives import objective_for
    from finetune.parallel.layout import Layout
    from finetune.planning.validation import (
        checked_vision,
        refuse_what_the_model_lacks,
        require_positions,
    )
    from finetune.tokenizer.opening import codec_for

    layout = Layout.of(config, args.devices)
    config, base = opened_as_a_run(config)
    refuse_what_the_model_lacks(config, base.backbone, config.static_shapes)
    files = base.files
    codec = codec_for(config, files)
    objective_for(config).check(config, base)
    data = data_with_defaults(
        config, base, codec, max(layout.data, 1), strict=False, sources=sources
    )
    config = data.config
    if args.show:
        inspection.show_samples(data, codec, args.show)
    failure: UserError | None = None
    vision = None
    try:
        check_all_is_used(data.sources)
        data.check(files, base.backbone.vocab_size)
        require_positions(data, base.backbone)
        if data.has_images or config.lora.vision:
            backend = detection.backend_to_plan_for(config.device, memory_is_given=False)
            vision = checked_vision(data, base, codec, layout, backend)
    except UserError as error:
        failure = error
    refusals = [str(failure)] if failure else []
    errors = data.bad_records() + refusals
    stats = statistics(data, packs_per_step=max(layout.data, 1) * config.num_microbatches)
    # A refusal may repeat some of the causes.
    faults = data.skipped(limit=None)
    faults += [line for line in str(failure or "").splitlines() if line not in faults]
    for line in [*faults, *summary_lines(stats)]:
        log.info(line)
    size = f"{stats['packs_per_step']} pack(s)"
    if config.records_per_step:
        size = step_size(config, stats["packs_per_step"])
    log.info(f"On {layout.world} device(s): {stats['steps']:,} steps of {size}.")
    if not refusals and layout.data and data.train:
        _count_computed_tokens(data, base, vision, layout, stats)
    for warning in stats["warnings"]:
        log.warning(warning)
    if args.save_reports:
        inspection.save_reports(
            data,
            stats,
            errors,
            errors_path=args.error_report_txt,
            stats_path=args.train_stats_json,
            config_file=args.train_yaml,
        )
    if args.create_corrected:
        inspection.write_corrected(data)
    log.info(f"{len(errors):,} error(s)." if errors else "No errors.")
    if errors and not failure:
        failure = BadData("\n".join(data.skipped()))
    return {
        "ok": not errors,
        "error": Failure.of(failure)._asdict() if failure else None,
        "bad_records": [
            {"file": str(file), "line": line, "cause": cause}
            for file, line, cause in data.problems()
        ],
        "skipped_records": skipped_records(data.sources),
        "data_files": data_files(data.sources),
        **stats,
    }


if __name__ == "__main__":
    command.run(main)
