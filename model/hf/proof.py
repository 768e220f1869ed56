"""Finds the fastest way to run an architecture that is exact, on a shrunken random copy of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from model.device import is_out_of_memory
from model.hf import shrinking, stock
from model.hf.findings import Findings
from model.hf.trial import Inexact, Trial

_FEWEST_BLOCKS = 4


def _fault_in(error: Exception) -> str:
    """A shortage of memory is this machine's, and must not be remembered as the model's fault."""
    if is_out_of_memory(error):
        raise MemoryError(str(error)) from error
    if isinstance(error, Inexact | stock.Unsupported):
        return str(error)
    if "_Mask" in str(error):
        return "its attention reads the mask"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


def _first_trial(settings: stock.Settings) -> Trial:
    """Blocks that only repeat earlier ones are left out, unless the model counts on them."""
    count = stock.blocks_for_every_kind(stock.language_model(settings, torch.float32))
    try:
        return Trial(settings, max(count, _FEWEST_BLOCKS), seed=0)
    except (IndexError, ValueError):
        return Trial(settings, None, seed=0)


class _Examiner:
    def __init__(self, settings: stock.Settings) -> None:
        failures = []
        as_it_is = shrinking.with_every_expert_chosen(settings, shrinking.VOCABULARY)
        for small in [*shrinking.shrunken(settings), as_it_is]:
            self.is_shrunken = small is not as_it_is
            try:
                self.trials = [_first_trial(small)]
                return
            except stock.Unsupported:
                raise
            except Exception as error:  # whatever a model raises of sizes that don't suit it
                if self.is_shrunken:
                    failures.append(_fault_in(error))
        raise stock.Unsupported(
            f"no shrunken copy of it runs, so nothing can be proven ({failures[0]})"
        )

    def fault(self, check: Callable[[Trial], None]) -> str | None:
        """Rounding can tip a router's choice, so a model with experts gets a second copy."""
        first = self.trials[0]
        try:
            check(first)
            return None
        except Inexact as error:
            if not first.has_experts:
                return _fault_in(error)
        except Exception as error:  # the model's own code, given what it did not expect
            return _fault_in(error)
        if len(self.trials) == 1:
            self.trials.append(Trial(first.settings, first.first_blocks, seed=1))
        try:
            check(self.trials[1])
        except Exception as error:
            return _fault_in(error)
        return None

    def training_fault(self, findings: Findings, static_shapes: bool = False) -> str | None:
        return self.fault(partial(Trial.train, findings=findings, static_shapes=static_shapes))


def prove(settings: stock.Settings) -> Findings:
    """Raises Unsupported if no way is exact."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), stock.quietly():
        return _prove(_Examiner(settings))


def _prove(examiner: _Examiner) -> Findings:
    best = examiner.trials[0].observed
    reason = "its config has lengths that we can't shrink, so no short test can show a pack exact"
    layouts = {"trees": "prefix tree", "packs": "pack"} if examiner.is_shrunken else {}
    for sharing, layout in layouts.items():
        findings = replace(best, sharing=sharing, reason=None if sharing == "trees" else reason)  # type: ignore[arg-type]
        if fault := examiner.training_fault(findings):
            reason = f"in a {layout}, {fault}"
            continue
        behind_a_trunk = partial(Trial.train_behind_a_trunk, findings=findings)
        return replace(
            findings,
            keeps_trunks=sharing == "trees" and not examiner.fault(behind_a_trunk),
            caches=not examiner.fault(partial(Trial.generate, findings=findings)),
            static_shapes=not examiner.training_fault(findings, static_shapes=True),
        )

    alone = replace(best, sharing="samples", reason=reason, caches=False, static_shapes=False)
    for attention in ("sdpa", "eager"):
        findings = replace(alone, attention=attention)
        fault = examiner.training_fault(findings)
        if not fault:
            return findings
    raise stock.Unsupported(f"even on a sample alone, {fault}")
