"""The objective that a config names."""

from finetune.config.sections import ObjectiveConfig
from finetune.objectives.distillation import Distillation
from finetune.objectives.preference import Dpo, Orpo, Preference, Simpo
from finetune.objectives.sft import Supervised
from model.objective import Objective

PREFERENCES: dict[str, type[Preference]] = {"dpo": Dpo, "simpo": Simpo, "orpo": Orpo}


def objective_for(config: ObjectiveConfig) -> Objective:
    if config.has_pairs:
        return PREFERENCES[config.kind](config)
    if config.kind == "distill":
        return Distillation(config.temperature)
    return Supervised()
