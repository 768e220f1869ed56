"""The metrics that score a run's held-out answers, and choose its best step."""

from typing import Any

from finetune.converting import steps
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, Setting, shown

# Ours, by the name under which LLaMA-Factory or Axolotl logs it.
_METRICS = {"rouge-1": "f1", "rouge-l": "rouge_l", "chrf": "chrf"}
_COMPUTED_DIFFERENTLY = {
    "f1": "f1 is ROUGE-1 over words that are split in another way, from 0 to 1",
    "rouge_l": "rouge_l is over words that are split in another way, from 0 to 1",
    "chrf": "chrf is the mean over answers, from 0 to 1, and not that of the whole corpus",
}


def put_metrics(conversion: Conversion, keys: Keys, logged: Setting[list[str]] | None) -> None:
    """`logged` are the metrics of generated answers that the original computes, if any."""
    deciding = keys.text("metric_for_best_model", "loss")
    direction = keys.switch("greater_is_better", default=not deciding.value.endswith("loss"))
    loads_best = keys.switch("load_best_model_at_end")
    settings: list[Setting[Any]] = [deciding, direction, loads_best]
    if logged:
        settings.append(logged)
    if not steps.evaluates(conversion):
        for setting in settings:
            conversion.no_effect(setting, "there is no evaluation data")
        return
    conversion.used(*settings)
    if loads_best.value:
        reason = "an earlier step stands for the run only if a test shows it better than the last"
        conversion.differs(loads_best, reason)

    name = deciding.value.removeprefix("eval_")
    has_answers = not conversion.has_pairs and not conversion.value("data.columns.text")
    stops_early = bool(conversion.value("early_stopping"))
    chooses_a_step = deciding.is_given or loads_best.value or stops_early
    if name in _METRICS and direction.value and has_answers:
        _put_scores(conversion, deciding, [name, *(logged.value if logged else [])])
    elif not chooses_a_step:
        if logged and has_answers:
            _put_scores(conversion, logged, logged.value)
        elif logged:
            conversion.differs(logged, "plain text and preference pairs have no answers to score")
    elif name == "loss" and not direction.value:
        if logged:
            conversion.differs(logged, "it is left out, since metrics would choose the best step")
        if has_answers:
            reason = "where the answers are short, JSON or tool calls, their score is used for"
            conversion.differs(deciding, f"{reason} the best step and early stopping, not the loss")
    else:
        extreme = "highest" if direction.value else "lowest"
        reason = f"the best step can't be that of the {extreme} {shown(name)}"
        if stops_early:
            conversion.unsupported(deciding, f"{reason}, so it would stop elsewhere", "metrics")
        else:
            conversion.differs(deciding, f"{reason}; see the metrics key")


def _put_scores(conversion: Conversion, origin: Setting[Any], names: list[str]) -> None:
    metrics = list(dict.fromkeys(_METRICS[name] for name in names if name in _METRICS))
    if metrics:
        conversion.put("metrics", metrics, origin)
    for metric in metrics:
        conversion.differs(origin, _COMPUTED_DIFFERENTLY[metric])
    if lacking := [shown(name) for name in names if name not in (*_METRICS, "perplexity")]:
        conversion.differs(origin, f"there is no built-in {' or '.join(lacking)}")
