"""How PEFT names a model's modules, now and in older adapters."""

from dataclasses import replace

from finetune.files import read_json
from finetune.weights.base import BaseModel
from finetune.weights.families import WRAPPERS
from finetune.weights.layout import FileLayout, HfLayout

PREFIX = "base_model.model."
SUFFIXES = {"A": "lora_A.weight", "B": "lora_B.weight", "magnitude": "lora_magnitude_vector"}
_WRAPPED = "model.language_model."
# Where a language model's modules lie: in a wrapper, in one before transformers 4.52, and alone.
_LANGUAGE_PREFIXES = (_WRAPPED, "language_model.model.", "model.")


def has_wrapped_twin(base: BaseModel) -> bool:
    """Whether we read Mistral's files, and PEFT would find a model with vision beside them."""
    config = base.files.folder / "config.json"
    if base.files.format != "mistral" or not config.exists():
        return False
    return read_json(config).get("model_type") in WRAPPERS


def layout_of(base: BaseModel) -> FileLayout:
    layout = base.adapter_layout
    if isinstance(layout, HfLayout) and has_wrapped_twin(base):
        return replace(layout, prefix=_WRAPPED)
    return layout


def modernised(key: str, modules: set[str], base: BaseModel) -> str:
    """An adapter's key, as it would be on this model. `modules` has PEFT's names for its own."""
    key = key.removeprefix(PREFIX)
    # PEFT sometimes saves a layer's own tensors, from inside its wrapper.
    for kind in ("weight", "bias"):
        for wrapper in (".token_adapter.base_layer", ".base_layer", ".modules_to_save"):
            if key.endswith(f"{wrapper}.{kind}"):
                key = key.removesuffix(f"{wrapper}.{kind}") + f".{kind}"
    candidates = [key, key.removeprefix("language_model."), base.renamed(key)]
    for old in filter(key.startswith, _LANGUAGE_PREFIXES):
        candidates += [new + key.removeprefix(old) for new in _LANGUAGE_PREFIXES]
    for candidate in candidates:
        parts = candidate.split(".")
        if any(".".join(parts[:length]) in modules for length in range(1, len(parts))):
            return candidate
    return key
