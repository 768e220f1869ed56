"""Judges a run by paired tests on held-out records, and words what a finished run prints."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from finetune.checkpoint.format import RunRecord
from finetune.checkpoint.history import History, Row, Series, read_rows
from finetune.checkpoint.locating import best_of_run, manifests_of_run
from finetune.errors import log
from finetune.significance import (
    BITS,
    LOSS,
    Comparison,
    Measurement,
    compare,
    figures_of,
    in_a_sentence,
    number,
    sentence,
)

Kind = Literal[
    "unknown", "flat", "worse", "close", "overfitting", "declining", "improving", "better"
]
NextStep = tuple[str, str]  # its purpose, and its command

_FEW_UPDATES = 50
_MANY_CUT_OFF = 0.25  # of the held-out answers
_GENERATE_TOKENS = 256  # that command's default max_tokens
_MUCH_LESS_LIKELY = 1.5  # times a log-probability


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    text: str
    warnings: list[str]
    next_steps: list[NextStep]


def has_rewards(record: RunRecord) -> bool:
    return record["config"].get("objective", {}).get("kind") == "grpo"


def samples_answers(record: RunRecord) -> bool:
    return has_rewards(record) or record["config"].get("objective", {}).get("on_policy", False)


def recommended_step(run_dir: Path, record: RunRecord, history: History) -> int:
    """Returns the last evaluated step, or 0, unless one that was kept is shown to be better."""
    if not history.last_step:
        return 0
    kept = [manifest["step"] for manifest in manifests_of_run(run_dir, record["id"]).values()]
    evidence = history.earlier_and_better(kept or None)
    return evidence.ours.step if evidence else history.last_step


def verdict_of(run_dir: Path, record: RunRecord) -> Verdict:
    return _Judgement(run_dir, record).verdict()


class _Judgement:
    def __init__(self, run_dir: Path, record: RunRecord) -> None:
        self.run_dir = run_dir
        self.record = record
        self.config = record["config"]
        self.config_file = shlex.quote(str(run_dir / "args.yaml"))
        self.history = History.of(run_dir, record["id"])
        self.evaluations = read_rows(run_dir, "eval")
        self.step = recommended_step(run_dir, record, self.history)
        self.start = "the starting adapter" if self.config.get("init_from") else "the base model"
        if quantize := self.config.get("quantize"):
            self.start += f" in {quantize}"

    def verdict(self) -> Verdict:
        deciding = self.history.deciding(0, self.step) if self.step else []
        if flat := self._flat(deciding):
            return flat
        if not deciding:
            return self._unknown()
        series = deciding[0]
        comparison, text = self._against_the_strongest(series)
        warnings = self._forgotten() + self._displaced() + self._cut_off()
        if original := self._against_the_original():
            # New tokens set a model back at first, so a falling loss says little.
            comparison, text = original, sentence(original, "the original model")
            if original.outcome == "worse":
                remedy = "The new tokens have not paid off yet. Train on more text, or learn fewer."
                return Verdict("worse", text, [remedy], self._scoring() + self._longer())
        elif name := self.record.get("original", {}).get("name"):
            warnings.append(
                f"It may still be worse than {name}, from before the vocabulary was extended, "
                "which was not scored."
            )

        overfitting = self._overfitting()
        if comparison.outcome == "worse":
            return self._worse(comparison, text, warnings)
        if samples_answers(self.record):
            return self._on_sampled_answers(series, comparison, text, warnings)
        if overfitting:
            return Verdict("overfitting", f"{overfitting} {text}", warnings, self._scoring())
        if comparison.outcome != "better":
            if not comparison.theirs.baseline:
                text += self._by_the_loss(series)
            return Verdict("close", text, warnings, self._scoring(on_more_rows=True))
        if self.step < _FEW_UPDATES:
            text += f" {self.step} updates are too few for most tasks."
        elif self._is_still_improving(series):
            text += " It is still improving."
        else:
            return Verdict("better", text, warnings, self._scoring())
        return Verdict("improving", text, warnings, self._scoring() + self._longer())

    def _on_sampled_answers(
        self, series: Series, comparison: Comparison, text: str, warnings: list[str]
    ) -> Verdict:
        """Judges a run whose answers are always new, so that it can't overfit them."""
        if decline := self._overfitting("Getting worse"):
            remedy = "To keep it steady, lower optim.lr, or raise records_per_step."
            return Verdict("declining", f"{decline} {text}", [remedy, *warnings], self._scoring())
        if comparison.outcome != "better":
            if not has_rewards(self.record):
                text += self._by_the_loss(series)
            next_steps = self._scoring(on_more_rows=True) + self._longer()
            return Verdict("close", text, warnings, next_steps)
        if self._is_still_improving(series):
            text += " It is still improving."
            return Verdict("improving", text, warnings, self._scoring() + self._longer())
        may_improve = len(series.steps) == 2  # nothing between its ends shows that it has levelled
        return Verdict("better", text, warnings, self._scoring() + may_improve * self._longer())

    def _flat(self, deciding: list[Series]) -> Verdict | None:
        """Returns the verdict of a run in which no group had a gradient."""
        rows = read_rows(self.run_dir, "train") if has_rewards(self.record) else []
        if not rows or any(row["flat_group_share"] < 1 for row in rows):
            return None
        is_every_step = len(rows) == rows[-1]["step"]
        tests = (compare(series.steps[self.step], series.steps[0]) for series in deciding)
        if not is_every_step and any(test.outcome != "same" for test in tests):
            return None
        text = (
            f"No group had a gradient in any {'step' if is_every_step else 'logged step'}: all "
            "the answers to a prompt had the same reward, which teaches nothing."
        )
        remedy = (
            "Read some in rollouts.jsonl. If they are all wrong, add easier prompts, or start from "
            "a short supervised run with init_from. If they are all right, give harder prompts."
        )
        return Verdict("flat", text, [remedy, *self._cut_off()], [])

    def _cut_off(self) -> list[str]:
        rows = [row for row in self.evaluations if row["step"] == self.step]
        share = rows[-1].get("eval_cut_off_share", 0) if rows else 0
        if share < _MANY_CUT_OFF:
            return []
        objective = self.config["objective"]
        has_tools = objective["tools"] or objective["environment"]
        return [
            f"{share:.0%} of its held-out answers are cut off. Raise objective.max_tokens "
            f"({objective['max_tokens']:,}){' or objective.max_turns' if has_tools else ''}, or "
            "ask for shorter answers."
        ]

    def _unknown(self) -> Verdict:
        cause = "it was not evaluated before and after"
        if len(self.evaluations) > 1:
            cause = "it has no figures for single held-out records that were not trained on"
        was_edited = has_rewards(self.record) and self.step > 0 and bool(self.history.having(0))
        if was_edited:
            cause = "its functions were edited on the way, so its rewards can't be compared"
        text = f"Nothing shows whether it got better: {cause}."
        return Verdict("unknown", text, self._displaced(), self._scoring(not was_edited))

    def _worse(self, comparison: Comparison, text: str, warnings: list[str]) -> Verdict:
        if comparison.theirs.baseline:
            more = "steps" if samples_answers(self.record) else "epochs"
            remedy = f"Use that, or try more data, more {more} or a larger model."
            return Verdict("worse", text, [remedy, *warnings], self._longer())
        remedy = "Lower optim.lr, or check that the evaluation data is like the training data."
        rates = ",".join(f"{self.config['optim']['lr'] / divisor:.1g}" for divisor in (10, 3))
        folder = shlex.quote(f"{self.run_dir}-sweep")
        sweep = f"finetune sweep {self.config_file} --optim.lr {rates} --run_dir {folder}"
        return Verdict("worse", text, [remedy], [("Try again", sweep)])

    def _against_the_strongest(self, series: Series) -> tuple[Comparison, str]:
        """Compares with the run's start, and first with any baseline that is stronger."""
        ours, start = series.steps[self.step], series.steps[0]
        against_start = compare(ours, start)
        text = sentence(against_start, self.start)
        strongest = max([start, *series.baselines], key=lambda one: one.merit)
        if strongest.baseline is None:
            return against_start, text
        comparison = compare(ours, strongest)
        sentences = [sentence(comparison, strongest.baseline)]
        if against_start.outcome == "better":
            value = number(start.figure, start.value)
            sentences.append(f"Better than {self.start}, which has {value}.")
        return comparison, " ".join(sentences)

    def _by_the_loss(self, series: Series) -> str:
        """Returns what the loss shows, where a score shows nothing."""
        losses = [one for one in self.history.having(0, self.step) if one.last.figure == LOSS]
        if series.last.is_loss or not losses:
            return ""
        comparison = compare(losses[0].steps[self.step], losses[0].steps[0])
        if comparison.outcome not in ("better", "worse"):
            return ""
        change = "fell" if comparison.outcome == "better" else "rose"
        before, after = comparison.theirs.value, comparison.ours.value
        return f" Its loss {change} from {before:.4f} to {after:.4f}."

    def _overfitting(self, name: str = "Overfitting") -> str:
        evidence = self.history.earlier_and_better([self.step]) or self.history.earlier_and_better()
        if evidence is None:
            return ""
        step = evidence.ours.step
        figures = figures_of(evidence)
        text = f"{name} since step {step:,}, which beats the last step: {figures}."
        if step != self.step:
            return f"{text} It was not kept, so the rest is of step {self.step:,}."
        return text

    def _is_still_improving(self, series: Series) -> bool:
        """Says whether the last step is better than the one a fifth or more before it."""
        for one in [series, *self.history.deciding(0, self.step)]:
            if before := [step for step in one.steps if 0 < step <= 0.8 * self.step]:
                return compare(one.steps[self.step], one.steps[max(before)]).outcome == "better"
        return False

    def _original_in(self, series: Series) -> Measurement | None:
        is_it = series.last.figure == BITS and self.step in series.steps
        return series.baselines[0] if is_it and series.baselines else None

    def _against_the_original(self) -> Comparison | None:
        for series in self.history.having(self.step):
            if original := self._original_in(series):
                return compare(series.steps[self.step], original)
        return None

    def _forgotten(self) -> list[str]:
        """Names each evaluation source that is shown to have got worse."""
        all_series = self.history.by_source(BITS) or self.history.by_source(LOSS)
        warnings = []
        for series in all_series:
            before = self._original_in(series) or series.steps.get(0)
            if before is None or self.step not in series.steps:
                continue
            after = series.steps[self.step]
            if compare(after, before).outcome == "worse":
                warnings.append(
                    f"{after.source} got worse: its {in_a_sentence(after.figure)} went "
                    f"from {before.value:.4f} to {after.value:.4f}. "
                    "To keep it, train on some data like it, or lower optim.lr."
                )
        return warnings

    def _displaced(self) -> list[str]:
        """Warns if the chosen answers got much less likely, which a preference loss can hide."""
        by_step: dict[int, Row] = {row["step"]: row for row in self.evaluations}
        last = self.step or max(by_step, default=0)
        before, after = (by_step.get(step, {}).get("chosen_log_prob", 0.0) for step in (0, last))
        if after >= _MUCH_LESS_LIKELY * before:
            return []
        return [
            f"The chosen answers got less likely too: their log-probability went from {before:.1f} "
            f"to {after:.1f}. Read some answers. If they have drifted, set "
            "objective.sft_weight: 1, or lower optim.lr."
        ]

    def _scoring(self, on_more_rows: bool = False) -> list[NextStep]:
        if self.config["no_ckpt"]:
            return []
        command = f"finetune evaluate --checkpoint {shlex.quote(str(self.run_dir))}"
        return [("Score it", f"{command} --data HELD_OUT" if on_more_rows else command)]

    def _longer(self) -> list[NextStep]:
        config = self.config
        is_kept = not config["no_ckpt"] and config.get("keep_optimizer", True)
        if not is_kept or self.step != self.history.last_step:
            return []
        length = f"--max_steps {2 * self.record['data']['steps']}"
        if config["num_epochs"]:
            length = f"--num_epochs {2 * config['num_epochs']}"
        command = f"finetune train {self.config_file} {length}"
        if self.record.get("ranks", 1) > 1:
            command += f" --devices {self.record['ranks']}"
        return [("Train on", command)]


def summarise(run_dir: Path, record: RunRecord) -> None:
    """Logs a finished run's losses or rewards, its verdict, and the commands to try next."""
    if rows := read_rows(run_dir, "train"):
        if has_rewards(record):
            _log_change("Training reward", rows, "reward", ".4f")
        else:
            _log_change("Training loss", rows, "loss", ".4f")
        _log_change("Tokens an answer", rows, "answer_tokens", ",.0f")
        tokens = sum(row["tokens"] for row in rows)
        computed = sum(row["computed_tokens"] for row in rows)
        saved = max(1 - computed / tokens, 0)
        log.info(
            f"Computed {computed:,} of the logged steps' {tokens:,} tokens ({saved:.0%} saved)."
        )
        steps: int = rows[-1]["step"]
        if skipped := steps - int(rows[-1].get("updates", steps)):
            log.warning(
                f"{skipped} of {steps} steps overflowed float16, and trained nothing. A few are "
                "usual. If they are many, lower optim.lr, or use dtype: bfloat16 or float32."
            )
    if rows := read_rows(run_dir, "eval"):
        if has_rewards(record):
            _log_change("Held-out reward", rows, "eval_reward", ".4f")
        else:
            _log_change("Evaluation loss", rows, "eval_loss", ".4f")
        scored = [row for row in rows if "score" in row]
        if scored and not (has_rewards(record) and scored[-1]["metric"] == "reward"):
            name = scored[-1]["metric"]
            before, after = (number(name, row["score"]) for row in (scored[0], scored[-1]))
            log.info(f"Held-out {in_a_sentence(name)}: {before} -> {after}")
        if "reward_accuracy" in rows[-1]:
            log.info(
                f"Held-out reward accuracy: {rows[-1]['reward_accuracy']:.1%}, "
                f"with a margin of {rows[-1]['reward_margin']:.3f}"
            )
    verdict = verdict_of(run_dir, record)
    log.info(f"Verdict: {verdict.text}")
    for warning in verdict.warnings:
        log.warning(warning)
    for purpose, command in verdict.next_steps:
        _suggest(purpose, command)
    if best := best_of_run(run_dir, record["id"]):
        path = shlex.quote(str(best.checkpoint))
        out = shlex.quote(str(run_dir / "merged"))
        log.info(f"{'Best' if best.evidence else 'Last'} checkpoint: {best.checkpoint}")
        longest = record["config"]["objective"]["max_tokens"] if samples_answers(record) else 0
        limit = f" --max_tokens {longest}" if longest > _GENERATE_TOKENS else ""
        has_images = any("images" in source for source in record["data"]["sources"])
        image = " --image FILE" if has_images else ""
        _suggest("Try it", f"finetune generate --checkpoint {path}{limit}{image}")
        _suggest("Export it", f"finetune export --checkpoint {path} --format hf --out {out}")


def _log_change(title: str, rows: list[Row], key: str, form: str) -> None:
    if values := [row[key] for row in rows if row.get(key) is not None]:
        log.info(f"{title}: {values[0]:{form}} -> {values[-1]:{form}}")


def _suggest(purpose: str, command: str) -> None:
    log.info(f"  {purpose + ':':11}{command}")
