"""The objective that a config names."""

from finetune.config.objective_schema import ObjectiveConfig
from finetune.objectives.distillation import Distillation
from finetune.objectives.dpo import Dpo
from finetune.objectives.orpo import Orpo
from finetune.objectives.preference import Preference
from finetune.objectives.simpo import Simpo
from finetune.objectives.supervised import Supervised
from model.objective import Objective

PREFERENCES: dict[str, type[Preference]] = {"dpo": Dpo, "simpo": Simpo, "orpo": Orpo}


def objective_for(config: ObjectiveConfig) -> Objective:
    if config.has_pairs:
        return PREFERENCES[config.kind](config)
    if config.kind == "distill":
        return Distillation(config.temperature)
    return Supervised()
