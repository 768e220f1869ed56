"""Estimates whether a run fits its devices, its traffic, hours and cost. Downloads no weights."""

import argparse
from collections.abc import Iterable
from dataclasses import asdict, replace
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune import command
from finetune.config.parsing import load_config
from finetune.errors import log
from utils._arguments import number

if TYPE_CHECKING:
    from finetune.plan import Estimate, LayoutResult
    from finetune.planning.plan import Plan

_GIB = 2**30


def _parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Config keys can be overridden.", allow_abbrev=False
    )
    add = parser.add_argument
    add("config", type=Path)
    add("--devices", type=number(int), help="ranks (default: this machine's GPUs, or the fewest)")
    add("--gpu", metavar="NAME", help="such as t4, a100 or h100 (default: this machine's)")
    add("--memory", type=number(float), metavar="GIB", help="of a device (default: the GPU's)")
    add("--price", type=number(float), help="of one GPU for an hour, in any currency")
    add("--json", action="store_true", help="print the result as one JSON object")
    return parser.parse_known_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    args, overrides = _parse(arguments)
    if args.json:
        return command.print_as_json(lambda: _plan(args, overrides))
    return 0 if _plan(args, overrides)["ok"] else 1


def _plan(args: argparse.Namespace, overrides: list[str]) -> dict[str, Any]:
    config = load_config(args.config, overrides)
    with command.starting_quickly():
        from finetune.plan import estimate

        found = estimate(config, args.devices, args.memory, args.gpu, args.price)
    config = found.config
    plan = found.plan
    capacity = found.capacity
    _show_memory(found)
    _show_longest_sample(plan, capacity, config.objective.longest_unit)
    for line in found.about_steps:
        log.info(line)
    result = found.result()
    if result.images:
        log.info(f"Over the run, the tower computes {result.images.tower_flops:.2g} FLOPs.")
    best = result.recommended
    sizes: dict[str, Any] = best.parallel if best else {}
    layout = replace(plan.layout, **sizes)
    if result.layout:
        _show_traffic(result.layout, best)
    if best:
        log.info(
            f"Recommended layout: {layout} ({best.gib:.1f} GiB, {layout.data} data-parallel ranks)"
        )
    if result.fits:
        log.info(f"It fits in {capacity / _GIB:.3g} GiB.")
        _show_hours(found)
        if result.images and (hours := result.images.tower_hours):
            minutes = _rounded((60 * hours[0], 60 * hours[1]))
            log.info(f"Of that, decoding the images and running the tower take {minutes} minutes.")
    else:
        log.info(f"It does not fit in {capacity / _GIB:.3g} GiB. {result.advice}")
    return {
        "ok": result.fits,
        "error": None,
        **asdict(result),
        "devices": plan.layout.world,
        "device_gib": capacity / _GIB,
        "recomputed_blocks": plan.recomputed_blocks,
        "steps": found.steps,
        "data_error": found.data_error._asdict() if found.data_error else None,
        "recommended_layout": str(layout) if best else None,
    }


def _show_memory(found: "Estimate") -> None:
    base, plan = found.base, found.plan
    device = found.gpu.name if found.gpu else plan.backend.name
    trainable, total = base.counts(plan.blueprint)
    log.info(f"{base.files.name}: {trainable:,} trainable of {total:,} parameters")
    dtype = str(plan.blueprint.dtype).removeprefix("torch.")
    log.info(f"{plan.layout.world} x {device} in {dtype}, {plan.layout}; {plan.choices}\n")
    for part, size in {**plan.parts, "total on each device": plan.total}.items():
        log.info(f"  {part:38}{size / _GIB:8.2f} GiB")
    if plan.offload:
        log.info(f"  {'and in host memory':38}{plan.offloaded_bytes / _GIB:8.2f} GiB")


def _show_traffic(own: "LayoutResult", best: "LayoutResult | None") -> None:
    columns = {"this layout": own}
    if best and best.parallel != own.parallel:
        columns["recommended"] = best

    def show(label: str, cells: Iterable[str]) -> None:
        log.info(f"{label:36}" + "".join(f"{cell:>16}" for cell in cells))

    layouts = columns.values()
    show("\nA rank receives in a step".ljust(37), columns)
    for kind in own.received_gib:
        if any(each.received_gib[kind] for each in layouts):
            show(f"  {kind}", (f"{each.received_gib[kind]:,.2f} GiB" for each in layouts))
    show("  total", (f"{sum(each.received_gib.values()):,.2f} GiB" for each in layouts))
    show("  tokens in that step, on all ranks", (f"{each.step_tokens:,}" for each in layouts))


def _show_hours(found: "Estimate") -> None:
    from finetune.plan import STEPS_OF_A_RATE, TOKENS_OF_A_RATE
    from finetune.planning.duration import ABOUT_ANSWERS

    if found.gpu is None:
        log.info("For an estimate of its hours on a GPU, name one, as with --gpu h100.")
        return
    hours, cost = found.hours_and_cost()
    generates = found.config.objective.generates
    unit = f"{STEPS_OF_A_RATE:,} steps" if generates else f"{TOKENS_OF_A_RATE:,} tokens"
    what = "The run takes" if found.work else f"Every {unit} take"
    line = f"{what} {_rounded(hours)} hours"
    if hours[1] < 1:
        line += f" ({_rounded((60 * hours[0], 60 * hours[1]))} minutes)"
    line += f" on {found.plan.layout.world} x {found.gpu.name}"
    if cost:
        line += f", at a cost of {_rounded(cost)} with a GPU-hour at {found.price:g}"
    log.info(
        f"\n{line}.\nThis is an estimate from counted operations and the GPU's peak speed, and "
        "not a measurement. Downloading, loading and compiling come on top."
    )
    if generates:
        log.info(ABOUT_ANSWERS)


def _rounded(bounds: tuple[float, float]) -> str:
    """Returns a range with two significant digits, and no exponent."""
    return " to ".join(f"{Decimal(f'{bound:.2g}'):,f}" for bound in bounds)


def _show_longest_sample(plan: "Plan", capacity: float, what: str) -> None:
    from finetune.planning.advice import longest_sample

    longest = longest_sample(plan, capacity, offload=False)
    if not longest:
        return
    line = f"\nThe longest {what} that fits has about {longest:,} tokens"
    if plan.backend.offloads:
        line += f", or {longest_sample(plan, capacity, offload=True):,} with offload_activations"
    log.info(f"{line}.")


if __name__ == "__main__":
    command.run(main)
