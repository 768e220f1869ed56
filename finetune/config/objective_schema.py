"""The keys under `objective`."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from pydantic import Field

from finetune.config.section import Section
from finetune.config.values import AnyCase, Number, PathText
from finetune.errors import UserError

_KEYS_OF = {
    "sft": (),
    "dpo": ("beta", "label_smoothing", "sft_weight"),
    "simpo": ("beta", "margin", "label_smoothing", "sft_weight"),
    "orpo": ("beta", "sft_weight"),
    "distill": ("teacher", "temperature", "quantize_teacher"),
}


@dataclass(frozen=True)
class ObjectiveConfig(Section):
    """What training minimises."""

    kind: Annotated[Literal["sft", "dpo", "simpo", "orpo", "distill"], AnyCase] = "sft"
    """Cross-entropy, a loss over chosen and rejected answers, or the divergence from a teacher."""
    beta: Annotated[Number, Field(gt=0)] = 0.1
    """Scales the rewards. For orpo, it is the weight of the odds ratio."""
    margin: Annotated[Number, Field(ge=0)] = 0.5
    """For simpo, how far the chosen answer's reward should be above the rejected one's."""
    label_smoothing: Annotated[Number, Field(ge=0, le=0.49)] = 0.0
    """For dpo and simpo, the share of the pairs that may be the wrong way round."""
    sft_weight: Annotated[Number, Field(ge=0)] | None = None
    """Adds the chosen answer's mean cross-entropy, with this weight. Unset, 0, or 1 for orpo."""
    teacher: PathText | None = None
    """For distill, a model or a checkpoint with the same tokenizer."""
    temperature: Annotated[Number, Field(gt=0)] = 1.0
    """For distill, divides the logits of both models."""
    quantize_teacher: Annotated[Literal["auto", "none", "int8", "nf4", "fp8"], AnyCase] = "auto"
    """How the teacher's weights are held. With auto, as it was trained, or as quantize says."""

    def __post_init__(self) -> None:
        for key in fields(self)[1:]:
            if getattr(self, key.name) != key.default and key.name not in _KEYS_OF[self.kind]:
                kinds = " or ".join(kind for kind, own in _KEYS_OF.items() if key.name in own)
                raise UserError(
                    f"objective.{key.name} has no effect with objective.kind: {self.kind}. "
                    f"Remove it, or choose {kinds}."
                )
        if self.kind == "distill" and not self.teacher:
            raise UserError("objective.kind: distill needs objective.teacher.")

    @property
    def has_pairs(self) -> bool:
        return self.kind in ("dpo", "simpo", "orpo")

    @property
    def has_reference(self) -> bool:
        return self.kind == "dpo"

    @property
    def supervised_weight(self) -> float:
        if self.sft_weight is None:
            return 1.0 if self.kind == "orpo" else 0.0
        return self.sft_weight
