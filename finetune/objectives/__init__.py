"""What a run minimises. objective.py has the interface, and each other file a kind of loss."""

from finetune.config.schema import Config
from finetune.objectives.distillation import Distillation, OnPolicyDistillation
from finetune.objectives.grpo import Grpo
from finetune.objectives.objective import Objective
from finetune.objectives.preference import Dpo, Orpo, Preference, Simpo
from finetune.objectives.sft import Supervised

_PREFERENCES: dict[str, type[Preference]] = {"dpo": Dpo, "simpo": Simpo, "orpo": Orpo}


def objective_for(config: Config) -> Objective:
    """Returns the objective that the config names. It opens no file."""
    kind = config.objective.kind
    if kind in _PREFERENCES:
        trains_prompts = bool(config.data.train_on_prompts)
        return _PREFERENCES[kind](config.objective, trains_prompts)
    if kind == "grpo":
        return Grpo(config)
    if config.objective.on_policy:
        return OnPolicyDistillation(config)
    if kind == "distill":
        return Distillation(config.objective.temperature)
    return Supervised()
