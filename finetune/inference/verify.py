"""Compares our logits and loss with a reference model's, which transformers runs.

One model is in memory at a time: ours runs first, and leaves its results in files.
"""

import gc
import importlib.util
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.config.flags import Flags
from finetune.data.encoding import encode_chunk
from finetune.data.samples import Options, from_stored
from finetune.errors import BadData, UserError, brief, install_command, log, need
from finetune.export import peft_adapter
from finetune.export.export import export
from finetune.inference.new_data import new_sources
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.io.hub import ModelFiles, locate
from finetune.io.images import decoded, known
from finetune.io.stores import without_credentials
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.image_processor import ImageProcessor
from finetune.weights import peft
from finetune.weights.base import BaseModel
from finetune.weights.merge import Trained, merged
from finetune.weights.opening import load_in_transformers, open_base, open_files
from finetune.weights.peft_layout import has_multimodal_hf_config
from finetune.weights.quantized.schemes import is_quantized
from model.batch import forest
from model.loss import Outputs
from model.sample import Sample, image_ids

_SENTENCES = (
    "A river carries sand from the hills to the sea, where it settles and slowly becomes stone.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Le train de nuit part à vingt-deux heures et arrive le lendemain matin.",
    "If 12 boxes hold 30 pencils each, then together they hold 360 pencils.",
    '{"city": "Lisbon", "days": 3, "sunny": true}',
    "Bread rises because yeast turns sugar into gas, which the dough traps.",
    "The meeting moved to Thursday, so please send your notes by Wednesday noon.",
)

# The mean logit error allowed, as a share of the logits' standard deviation.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_LARGEST_OVER_MEAN = 20
_ROUNDED_WEIGHTS = 0.25  # of a dtype's tolerance, where only the weights have that dtype
_REROUTED_SHARE = 0.1  # of a sample's tokens
_COMPARED_WEIGHTS = 32
# An export may lose this share of training's update, plus so many standard errors.
_MOST_LOST = 0.02
_STANDARD_ERRORS = 4


def built_in_samples(codec: Codec, count: int, seq_len: int) -> list[Sample]:
    """Returns samples of built-in text, each a sentence longer than the one before."""
    samples = []
    for first in range(count):
        numbers = range(first, 2 * first + 2)
        text = " ".join(_SENTENCES[number % len(_SENTENCES)] for number in numbers)
        tokens = np.array(codec.samples(text, Counter())[0].tokens[:seq_len])
        samples.append(Sample(tokens, np.arange(len(tokens)) > 0))
    return samples


def first_samples(
    saved: SavedModel, source: str, flags: Flags, count: int, seq_len: int
) -> list[Sample]:
    _, sources = new_sources(saved, "--data", source, flags)
    samples: list[Sample] = []
    codec = saved.codec
    for mapping, path in [(each.mapping, file) for each in sources for file in each.files]:
        options = Options(seq_len, "truncate", mapping)
        for line, raw in mapping.rows(path, None):
            encoded = encode_chunk(codec, options, [(0, 0, line, raw)], (path,))
            if encoded.problems:
                raise BadData(f"{path}, line {line}: {encoded.problems[0].cause}.")
            tokens, images = (
                np.split(values, np.cumsum(encoded.index[counts]))[:-1]
                for values, counts in (
                    (encoded.tokens, "length"),
                    (encoded.image_tokens, "image_tokens"),
                )
            )
            samples += map(from_stored, tokens, images)
            if len(samples) >= count:
                return samples[:count]
    if not samples:
        name = without_credentials(source)
        raise BadData(f"--data: {name} has no targets within --seq_len {seq_len}.")
    return samples


def run_ours(
    runtime: Runtime,
    saved: SavedModel,
    samples: list[Sample],
    dtype: torch.dtype,
    scratch: Path,
) -> list[Path]:
    """Runs each sample, and returns the files where rank 0 put logits and loss. A collective."""
    longest = max(map(len, samples))
    engine = load_engine(runtime, saved, dtype, merge=False, longest_microbatch=longest)
    engine.images.prepare(image for sample in samples for image in image_ids(sample.ids))
    paths = [scratch / f"{number}.safetensors" for number in range(len(samples))]
    for sample, path in zip(samples, paths, strict=True):
        targets = forest([sample])
        every_token = forest([Sample(sample.ids, np.ones_like(sample.loss_mask))])
        log_prob = engine.infer(engine.inputs(targets), Outputs.summed_log_probs)
        logits = engine.infer(engine.inputs(every_token), Outputs.logits)
        assert log_prob is not None and logits is not None
        if runtime.rank == 0:
            loss = -log_prob / len(targets.target_token)
            save_file({"logits": logits.cpu().contiguous(), "loss": loss.cpu()}, path)
    del engine
    gc.collect()
    runtime.free_cache()
    return paths


def is_adapter(baseline: str) -> bool:
    return Path(baseline, peft.CONFIG_FILE).exists()


def load_reference(
    base: BaseModel,
    trained: Trained | None,
    baseline: str | None,
    dtype: torch.dtype,
    scratch: Path,
) -> Any:
    """Loads `baseline`, or else the base with what was trained. Files go in `scratch`."""
    if baseline and is_adapter(baseline):
        return _with_adapter(base, Path(baseline), dtype, scratch)
    if baseline and baseline.endswith(".gguf"):
        raise UserError(
            "--baseline: transformers can't check a GGUF file. Verify the hf export instead."
        )
    if baseline:
        return _full_model(open_base(baseline), None, dtype, scratch)
    if trained and _runs_in_peft(base, trained):
        if importlib.util.find_spec("peft"):
            if trained.origin and is_adapter(str(trained.origin)):
                return _with_adapter(base, trained.origin, dtype, scratch)
            (scratch / "adapter").mkdir()
            peft_adapter.write_adapter(scratch / "adapter", base, trained, torch.float32)
            return _with_adapter(base, scratch / "adapter", dtype, scratch)
        log.info(f"To check the adapter against PEFT, run: {install_command('verify')}")
    return _full_model(base, trained, dtype, scratch)


def _runs_in_peft(base: BaseModel, trained: Trained) -> bool:
    is_pefts = trained.origin is not None and is_adapter(str(trained.origin))
    if not (trained.adapted or is_pefts) or trained.info.quantize:
        return False
    if has_multimodal_hf_config(base) and _hf_files(base).format != "hf":
        return False
    return not peft_adapter.has_dora_on_experts(trained.tensors)


def adapter_in_checkpoint(base: BaseModel, trained: Trained | None) -> str | None:
    """Returns the checkpoint's own PEFT folder, which users will serve, if PEFT can check it."""
    if not (trained and trained.origin and importlib.util.find_spec("peft")):
        return None
    folder = str(trained.origin / "peft")
    return folder if is_adapter(folder) and _runs_in_peft(base, trained) else None


def _hf_files(base: BaseModel) -> ModelFiles:
    """Returns the Hugging Face weights' files, if the folder has them beside Mistral's."""
    return locate(str(base.files.folder), prefer_hf=True)


def _full_model(base: BaseModel, trained: Trained | None, dtype: torch.dtype, scratch: Path) -> Any:
    if trained or base.files.format != "hf" or is_quantized(base.config):
        log.info(
            "transformers reads a converted copy, so this checks the arithmetic and not the "
            "conversion."
        )
        export(base, trained, "hf", scratch / "model", dtype if trained else None)
        base = open_base(str(scratch / "model"))
    return load_in_transformers(base, dtype)


def _with_adapter(base: BaseModel, adapter: Path, dtype: torch.dtype, scratch: Path) -> Any:
    library = need("peft", "--baseline with an adapter", "verify")
    if has_multimodal_hf_config(base):  # the adapter's keys are that model's
        base = open_files(_hf_files(base))
        if base.files.format != "hf":
            raise UserError(
                f"PEFT needs Hugging Face's weights for {adapter}, and {base.files.name} has only "
                "Mistral's. Verify the hf export instead."
            )
    model = _full_model(base.with_embeddings({}), None, dtype, scratch)
    if "vocab_size" in base.table_changes:
        model.resize_token_embeddings(base.backbone.vocab_size, mean_resizing=False)
    try:
        return library.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"PEFT can't load {adapter} on {base.files.name}: {brief(error)}"
        ) from error


@dataclass(frozen=True)
class Difference:
    tokens: int
    largest: float  # these two are errors of the logits
    mean: float
    loss: float
    spread: float  # the logits' standard deviation
    rerouted: int = 0  # tokens that the errors leave out

    def within(self, tolerance: float) -> bool:
        allowed = tolerance * self.spread
        logits_agree = self.mean <= allowed and self.largest <= _LARGEST_OVER_MEAN * allowed
        return logits_agree and self.loss <= allowed


def default_tolerance(saved: SavedModel, baseline: str | None, dtype: torch.dtype) -> float:
    """Returns the dtype's tolerance, or more if the baseline is stored in a coarser dtype."""
    if not saved.trained or not baseline or baseline.endswith(".gguf"):
        return TOLERANCE[dtype]
    if is_adapter(baseline):
        stored = next(iter(peft.tensors_in(Path(baseline)).values())).dtype
    else:
        stored = open_base(baseline).dtype
    return max(TOLERANCE[dtype], _ROUNDED_WEIGHTS * TOLERANCE.get(stored, 0))


def may_reroute(saved: SavedModel, tolerance: float) -> bool:
    """Returns whether rounding may break a near tie between experts the other way."""
    counts = saved.base.backbone.expert_counts
    has_experts = any(count > 1 or peft.is_expert(module) for module, count in counts.items())
    return has_experts and tolerance > TOLERANCE[torch.float32]


def _stock_inputs(ids: np.ndarray, processor: ImageProcessor | None) -> dict[str, Tensor]:
    """Returns transformers' arguments for these tokens, with the processor's for their images."""
    is_image = torch.from_numpy(ids < 0)[None]
    if processor is None or not is_image.any():
        return {"input_ids": torch.from_numpy(ids)[None]}
    images = []
    remaining = ids[ids < 0]
    while len(remaining):
        images.append(decoded(known[int(remaining[0])].read()))
        remaining = remaining[processor.tokens_for(images[-1].size) :]
    outputs = processor.run(f"{processor.mark * len(images)} and so", images)
    inputs = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
    their_ids = inputs["input_ids"]
    for name, value in inputs.items():
        if value.shape == their_ids.shape and name.endswith(("_ids", "attention_mask")):
            of_image = value[their_ids == processor.placeholder][0]
            inputs[name] = torch.where(is_image, of_image, value[0, -1])
    inputs["input_ids"] = torch.where(is_image, processor.placeholder, torch.from_numpy(ids))
    return inputs


@torch.no_grad()
def logits_agree(
    reference: Any,
    samples: list[Sample],
    our_results: list[Path],
    tolerance: float,
    reroutes: bool,
    processor: ImageProcessor | None = None,
) -> bool:
    """Logs each sample's errors, and returns whether all are within the tolerance."""
    failures = 0
    for number, (sample, path) in enumerate(zip(samples, our_results, strict=True), 1):
        inputs = {
            name: value.to(reference.device, reference.dtype if value.is_floating_point() else None)
            for name, value in _stock_inputs(sample.inputs, processor).items()
        }
        theirs = reference(**inputs).logits[0].float().cpu()
        error = _difference(theirs, sample, path, tolerance if reroutes else None)
        failures += not error.within(tolerance)
        verdict = "ok" if error.within(tolerance) else "DIFFERENT"
        if error.rerouted:
            verdict += f", without {error.rerouted} token(s) that may have gone to other experts"
        unit = error.spread or 1  # the tolerance's
        log.info(
            f"batch {number:2}: {error.tokens:5} tokens  "
            f"logit error largest {error.largest / unit:.2e} mean {error.mean / unit:.2e}  "
            f"loss error {error.loss / unit:.2e}  {verdict}"
        )
    if failures:
        bound = f"{tolerance:g} of the logits' standard deviation"
        log.info(f"FAILED: {failures} of {len(samples)} batches differ by more than {bound}.")
    return not failures


def _difference(
    theirs: Tensor, sample: Sample, our_results: Path, rerouted_past: float | None
) -> Difference:
    """Returns the errors, without the few tokens furthest past the tolerance `rerouted_past`."""
    tokens, is_target = sample.ids, sample.loss_mask
    ours = load_file(our_results)
    if theirs.shape != ours["logits"].shape:
        raise UserError(
            f"--baseline has {theirs.shape[1]:,} tokens, and the model {ours['logits'].shape[1]:,}."
        )
    errors = (theirs - ours["logits"]).abs()
    spread = theirs.std(-1).mean().item()
    kept = torch.ones(len(errors), dtype=torch.bool)
    if rerouted_past is not None:
        worst = errors.mean(-1).topk(min(math.ceil(_REROUTED_SHARE * len(kept)), len(kept) - 1))
        kept[worst.indices[worst.values > rerouted_past * spread]] = False
        # So that they add nothing to the loss's error either.
        theirs = torch.where(kept[:, None], theirs, ours["logits"].float())
    ids = torch.from_numpy(tokens)
    their_loss = F.cross_entropy(theirs[is_target[1:]], ids[1:][is_target[1:]])
    return Difference(
        tokens=len(tokens),
        largest=errors[kept].max().item(),
        mean=errors[kept].mean().item(),
        loss=(their_loss - ours["loss"]).abs().item(),
        spread=spread,
        rerouted=int((~kept).sum()),
    )


@dataclass(frozen=True)
class RetainedUpdate:
    """The share of training's weight update that a baseline has."""

    share: float
    error: float  # the share's standard error, from the rounding of each weight

    @property
    def is_all(self) -> bool:
        return abs(self.share - 1) <= _MOST_LOST + _STANDARD_ERRORS * self.error


def retained_update(baseline: str, saved: SavedModel) -> RetainedUpdate | None:
    """Projects the baseline's change from the base onto training's, in some of the weights.

    An update may be smaller than what rounding does to the logits, but it shows in their sum.
    Returns None if nothing was trained.
    """
    base, trained = saved.base, saved.trained
    # A full model that is given as a checkpoint is its own base.
    if not trained or not trained.origin or trained.origin.resolve() == base.files.folder:
        return None
    if is_adapter(baseline):
        theirs = merged(base, peft.read_adapter(Path(baseline), base), torch.float32)
    else:
        other = open_base(baseline, base.backbone_name)
        theirs = (other.with_tower() if base.backbone.has_tower else other).tensors
    before = merged(base, saved.untrained().trained, torch.float32)
    ours = merged(base, trained, torch.float32)
    changed = sorted(trained.changed_weights(base.tensors))
    shared = [name for name in changed if name in theirs and theirs[name].shape == ours[name].shape]
    total = missed = variance = 0.0
    for name in shared[:: max(len(shared) // _COMPARED_WEIGHTS, 1)]:
        exact = ours[name].load()
        update = exact - before[name].load()
        terms = (exact - theirs[name].load()) * update
        total += update.square().sum().item()
        missed += terms.sum().item()
        variance += terms.square().sum().item()
    return RetainedUpdate(1 - missed / total, math.sqrt(variance) / total) if total else None
