"""The objective that a config names."""

from finetune.config.objective_schema import ObjectiveConfig
from finetune.training.objectives.distillation import Distillation
from finetune.training.objectives.dpo import Dpo
from finetune.training.objectives.orpo import Orpo
from finetune.training.objectives.preference import Preference
from finetune.training.objectives.simpo import Simpo
from finetune.training.objectives.supervised import Supervised
from model.objective import Objective

PREFERENCES: dict[str, type[Preference]] = {"dpo": Dpo, "simpo": Simpo, "orpo": Orpo}


def objective_for(config: ObjectiveConfig) -> Objective:
    if config.has_pairs:
        return PREFERENCES[config.kind](config)
    if config.kind == "distill":
        return Distillation(config.temperature)
    return Supervised()
