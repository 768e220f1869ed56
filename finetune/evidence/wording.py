"""Figures and comparisons in words, for the terminal and the report."""

from finetune.evidence.paired import Comparison

HEADINGS = {
    "loss": "Loss",
    "exact_match": "Exact match",
    "exact_match_ignore_case": "Exact match, any case",
    "f1": "Word F1",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
    "valid_json": "Valid JSON",
    "tool_call_accuracy": "Tool calls",
    "tool_name_accuracy": "Tool names",
    "label_accuracy": "Likeliest label",
    "macro_f1": "Macro F1",
    "bits_per_byte": "Bits a byte",
    "reward_accuracy": "Reward accuracy",
    "reward_margin": "Reward margin",
    "chosen_log_prob": "Chosen log-probability",
    "rejected_log_prob": "Rejected log-probability",
}
_NOT_SHARES = ("loss", "bits_per_byte", "reward_margin", "chosen_log_prob", "rejected_log_prob")
_IN_A_SENTENCE = {
    "loss": "loss",
    "exact_match": "exact match",
    "f1": "word F1",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
    "tool_call_accuracy": "tool call accuracy",
    "bits_per_byte": "bits a byte",
}


def in_a_sentence(figure: str) -> str:
    return _IN_A_SENTENCE.get(figure, figure)


def is_percentage(figure: str) -> bool:
    """A user's metric may have any scale, so it is never one."""
    return figure in HEADINGS and figure not in _NOT_SHARES


def number(figure: str, value: float) -> str:
    return format(value, ".1%" if is_percentage(figure) else ".4f")


def figures_of(comparison: Comparison) -> str:
    """Returns, for example, "exact match 90.0% against 40.0%, on 30 held-out record(s)"."""
    ours, theirs = comparison.ours, comparison.theirs
    return (
        f"{in_a_sentence(ours.figure)} {number(ours.figure, ours.value)} against "
        f"{number(ours.figure, theirs.value)}, on {ours.records:,} held-out record(s)"
    )


def sentence(comparison: Comparison, opponent: str) -> str:
    figures = figures_of(comparison)
    if comparison.outcome in ("better", "worse"):
        return f"{comparison.outcome.capitalize()} than {opponent}: {figures}."
    text = f"Too close to call against {opponent}: {figures}."
    if comparison.records_needed:
        return f"{text} About {comparison.records_needed:,} held-out rows would settle it."
    return f"{text} These rows show no real difference."
