"""Which of TRL's trainers a config is for. The file does not say, and the defaults depend on it."""

import os
import re

from finetune.converting import hf_trainer
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, shown
from finetune.data.pairs import TURNS

_KINDS_BY_LOSS = {
    "nll": "sft",
    "chunked_nll": "sft",
    "sigmoid": "dpo",
    "robust": "dpo",
    "simpo": "simpo",
}
# TRL refuses a key that its trainer does not have. So each of these leaves only some trainers.
_TRAINERS_BY_KEYS = {
    """packing packing_strategy eval_packing assistant_only_loss completion_only_loss eos_token
    dataset_text_field dataset_kwargs shuffle_dataset max_seq_length""": {"sft"},
    """precompute_ref_log_probs precompute_ref_batch_size sync_ref_model f_divergence_type
    use_weighting loss_weights ld_alpha rpo_alpha""": {"dpo"},
    "beta max_prompt_length": {"dpo", "orpo"},
}
_OTHER_TRAINERS = {"cpo", "simpo", "kto", "grpo", "rloo", "ppo", "reward"}


def put_objective(conversion: Conversion, keys: Keys, fields: set[str]) -> str:
    """Returns objective.kind. `fields` are those of the training data, if they are known."""
    losses = keys.names("loss_type")
    loss = "+".join(losses.value)
    if loss in _KINDS_BY_LOSS:
        conversion.put("objective.kind", _KINDS_BY_LOSS[loss], losses)
    elif loss:
        conversion.put("objective.kind", "dpo" if keys.has("beta") else "sft", losses)
        conversion.unsupported(losses, f"shardtune has no {shown(loss)} loss")
    elif not conversion.draft.is_given("objective.kind"):
        _put_inferred_kind(conversion, keys, fields)

    kind = str(conversion.value("objective.kind")).lower()
    if conversion.has_pairs:
        conversion.copy("objective.beta", keys.number("beta", 0.1))
    if kind == "simpo":
        conversion.copy("objective.margin", keys.number("simpo_gamma", 0.5))
        conversion.copy("objective.sft_weight", keys.number("cpo_alpha", 1.0))
    if kind == "dpo":
        conversion.copy_if_given("objective.sft_weight", keys.number("rpo_alpha"))
    hf_trainer.put_supervised_term(conversion, keys.count("per_device_train_batch_size", 8))
    smoothing = keys.number("label_smoothing")
    if kind == "simpo" or (kind == "dpo" and loss == "robust"):
        conversion.copy_if_given("objective.label_smoothing", smoothing)
    elif smoothing.value:
        conversion.unsupported(smoothing, "DPO is smoothed only as with loss_type: robust")
    else:
        conversion.no_effect(smoothing, "turned off")
    return kind


def _put_inferred_kind(conversion: Conversion, keys: Keys, fields: set[str]) -> None:
    """The keys and the data rule trainers out. If several remain, a name may pick one of them."""
    possible = {"sft", "dpo", "orpo"}
    for names, trainers in _TRAINERS_BY_KEYS.items():
        if keys.has(*names.split()) and possible & trainers:
            possible &= trainers
    if fields and len(possible) > 1:
        if "rejected" not in fields and "sft" in possible:
            possible = {"sft"}
        elif fields.isdisjoint((*TURNS, "text", "completion")):
            possible -= {"sft"}
    if len(possible) == 1:
        conversion.put("objective.kind", min(possible), reason="as its keys or its data show")
        return

    origin = keys.raw("loss_type")
    file = conversion.file
    names_by_place = {
        "the file's name": file.stem,
        "its folder's name": file.parent.name,
        "output_dir": os.path.basename(keys.text("output_dir").value.rstrip("/")),
    }
    for place, name in names_by_place.items():
        named = set(re.split("[^a-z]+", name.lower())) & {"sft", "dpo", "orpo", *_OTHER_TRAINERS}
        if len(named) == 1 and named <= possible:
            (kind,) = named
            conversion.put("objective.kind", kind, reason=f"as {place} says")
            reason = f"only {place} says that it is for {kind}"
            conversion.differs(origin, f"{reason}. If not, convert it with --objective.kind")
            return
        if named:
            break
    conversion.put("objective.kind", "sft" if "sft" in possible else "dpo", reason="a guess")
    conversion.unsupported(
        origin,
        f"nothing says whether the file is for {' or '.join(sorted(possible))}, and the defaults "
        "depend on it. Convert it again with --objective.kind",
    )
