"""Has PEFT itself merge an adapter that is more than LoRA on a language model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError, brief, log, need, without_warnings
from finetune.weights.base import BaseModel
from finetune.weights.quantized.schemes import is_quantized
from finetune.weights.stock_model import load_in_transformers
from finetune.weights.tensors import Lazy, Tensors

_TOLERANCE = 1e-3  # of the logits' standard deviation
_PROBE_TOKENS = 16


def merged_by_peft(folder: Path, base: BaseModel, feature: str) -> tuple[Tensors, Tensors]:
    """Returns the tensors that differ from the base's: the backbone's, and then its towers'.

    `feature` says why PEFT is needed. The whole model is in memory, in float32.
    """
    library = need("peft", f"{folder} has {feature}, so it", "verify")
    if base.files.format != "hf" or is_quantized(base.config):
        raise UserError(
            f"{folder} has {feature}, which PEFT merges only into an unquantised model in Hugging "
            "Face's format. Make one with `finetune export --format hf`, and give it as --model."
        )
    log.info(f"{folder} has {feature}, so PEFT merges it, with the whole model in memory.")
    try:
        with without_warnings():
            model = _merged_model(library, folder, base)
    except UserError:
        raise
    except (RuntimeError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{folder} has {feature}, and PEFT can't merge it into {base.files.name} "
            f"({brief(error)}). If that is its base, run it with PEFT itself."
        ) from error

    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight and base.tied:
        state.pop("lm_head.weight", None)  # the files have it once
    in_file = revert_weight_conversion(model, state)
    try:
        stored = base.stored_in({name: Lazy.of(tensor) for name, tensor in in_file.items()})
        fits = stored.vision.keys() <= base.stored.vision.keys()
    except UserError:
        fits = False
    if not fits:
        raise UserError(
            f"{folder} has {feature}, which gives {base.files.name} other tensors. Save what "
            "PEFT's merge_and_unload returns, and give that folder as the model."
        )
    return _changed(stored.tensors, base.tensors), _changed(stored.vision, base.stored.vision)


def _merged_model(library: Any, folder: Path, base: BaseModel) -> Any:
    model = load_in_transformers(base, torch.float32)
    if "vocab_size" in base.table_changes:
        model.resize_token_embeddings(base.backbone.vocab_size, mean_resizing=False)
    config = library.PeftConfig.from_pretrained(folder)
    config.inference_mode = True
    adapted = library.PeftModel(model, config)
    if left_over := adapted.load_adapter(folder, "default").unexpected_keys:
        raise ValueError(f"the model has no place for {left_over[0]}")
    wanted = _logits(adapted.eval())
    merged = adapted.merge_and_unload()
    if not (_logits(merged) - wanted).abs().mean() <= _TOLERANCE * wanted.std():
        raise ValueError("the merged model gives other logits than the adapter")
    return merged


@torch.no_grad()
def _logits(model: Any) -> Tensor:
    return model(input_ids=torch.arange(_PROBE_TOKENS)[None], use_cache=False).logits


def _changed(merged: Tensors, base: Tensors) -> Tensors:
    return {
        name: lazy
        for name, lazy in merged.items()
        if not torch.equal(lazy.load().float(), base[name].load().float())
    }
