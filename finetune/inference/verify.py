"""Runs our model and transformers' on the same batches, one model in memory at a time."""

import gc
import importlib.util
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from finetune.data.encoding import TARGET_BIT, Options, encode_chunk
from finetune.data.reading import read_file
from finetune.data.sources import expand
from finetune.errors import UserError, brief, log, need
from finetune.inference.generator import load_model
from finetune.tokenizer.codec import Codec
from finetune.weights import export
from finetune.weights.base import BaseModel
from finetune.weights.formats import peft
from finetune.weights.merge import Trained
from model.batch import forest
from model.kernels.attention import TiledAttention
from model.kernels.segments import SegmentAttention

Sample = tuple[np.ndarray, np.ndarray]
# The mean logit error allowed, as a share of the logits' standard deviation. The largest may be 20 times it.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SENTENCES = (
    "A river carries sand from the hills to the sea, where it settles and slowly becomes stone.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Le train de nuit part à vingt-deux heures et arrive le lendemain matin.",
    "If 12 boxes hold 30 pencils each, then together they hold 360 pencils.",
    '{"city": "Lisbon", "days": 3, "sunny": true}',
    "Bread rises because yeast turns sugar into gas, which the dough traps.",
    "The meeting moved to Thursday, so please send your notes by Wednesday noon.",
)


@dataclass(frozen=True)
class Difference:
    tokens: int
    largest: float
    mean: float
    loss: float
    spread: float

    def within(self, tolerance: float) -> bool:
        allowed = tolerance * self.spread
        return self.mean <= allowed and self.largest <= 20 * allowed and self.loss <= allowed


def batches(
    codec: Codec, data: str | None, columns: dict[str, str], count: int, seq_len: int
) -> list[Sample]:
    if data is None:
        texts = (
            " ".join(_SENTENCES[(n + k) % len(_SENTENCES)] for k in range(2 + n))
            for n in range(count)
        )
        samples = [np.array(codec.samples(text, Counter())[0].tokens[:seq_len]) for text in texts]
        return [(tokens, np.arange(len(tokens)) > 0) for tokens in samples]
    options, found = Options(seq_len, "truncate", columns, True), list[Sample]()
    for path, (line, raw) in (
        (file, row) for file in expand(data) for row in read_file(file, columns)
    ):
        encoded = encode_chunk(codec, options, [(0, 0, line, raw)])
        if encoded.problems:
            raise UserError(f"{path}, line {line}: {encoded.problems[0].cause}.")
        for start, stop in itertools.pairwise([0, *encoded.index["length"].cumsum()]):
            stored = encoded.tokens[start:stop]
            found.append(((stored & ~TARGET_BIT).astype(np.int64), stored >= TARGET_BIT))
        if len(found) >= count:
            break
    if not found:
        raise UserError(
            f"--data: {data} does not exist, or has no targets within --seq_len {seq_len}."
        )
    return found[:count]


@torch.no_grad()
def _run_ours(
    base: BaseModel,
    trained: Trained | None,
    samples: list[Sample],
    device: torch.device,
    dtype: torch.dtype,
    out: Path,
) -> None:
    model = load_model(base, trained, device, dtype, merge=False)
    for number, (tokens, is_target) in enumerate(samples):
        targets, everywhere = (
            forest([(tokens, is_target)]),
            forest([(tokens, np.ones_like(is_target))]),
        )
        mask = (SegmentAttention if device.type == "cpu" else TiledAttention)(targets, device)
        loss = model(targets.to(device), mask) / len(targets.target_token)
        logits = model(everywhere.to(device), mask, None, True)
        save_file(
            {"logits": logits.cpu().contiguous(), "loss": loss.cpu()}, out / f"{number}.safetensors"
        )


def load_reference(base: BaseModel, dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    base.files.weight_files()
    auto = (
        transformers.AutoModelForImageTextToText
        if base.wrapped
        else transformers.AutoModelForCausalLM
    )
    config = transformers.AutoConfig.for_model(**base.config)
    # Eager attention is the one that honours soft-capping.
    return auto.from_pretrained(
        base.files.folder, config=config, dtype=dtype, attn_implementation="eager"
    )


def _reference(
    base: BaseModel,
    trained: Trained | None,
    baseline: str | None,
    dtype: torch.dtype,
    scratch: Path,
) -> Any:
    adapter = Path(baseline) if baseline and Path(baseline, peft.CONFIG_FILE).exists() else None
    if baseline and not adapter:
        if baseline.endswith(".gguf"):
            raise UserError(
                "--baseline: transformers can't check a GGUF file. Verify the hf export instead."
            )
        base, trained = BaseModel.open(baseline), None
    elif (
        trained
        and not adapter
        and trained.adapted
        and not trained.recipe.quantize
        and importlib.util.find_spec("peft")
    ):
        export.export(base, trained, "peft", adapter := scratch / "adapter", torch.float32)
    trained = None if adapter else trained
    if trained or base.files.format != "hf":
        log.info(
            "transformers reads a converted copy, so this checks the arithmetic and not the conversion."
        )
        export.export(base, trained, "hf", scratch / "model", dtype if trained else None)
        base = BaseModel.open(str(scratch / "model"))
    model = load_reference(base, dtype)
    try:
        return (
            need("peft", "--baseline with an adapter", "peft").PeftModel.from_pretrained(
                model, adapter
            )
            if adapter
            else model
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"PEFT can't load {adapter} on {base.files.name}: {brief(error)}"
        ) from error


def tolerance(
    base: BaseModel, trained: Trained | None, baseline: str | None, dtype: torch.dtype
) -> float:
    """An export rounds what was trained to its own dtype, and a comparison can't be finer than that."""
    stored = torch.float32
    if trained and baseline and Path(baseline, peft.CONFIG_FILE).exists():
        stored = next(iter(peft.read_adapter(Path(baseline), base).tensors.values())).dtype
    elif trained and baseline and not baseline.endswith(".gguf"):
        stored = BaseModel.open(baseline).dtype
    return max(TOLERANCE[dtype], TOLERANCE.get(stored, 0) / 4)


def compare(
    base: BaseModel,
    trained: Trained | None,
    baseline: str | None,
    samples: list[Sample],
    devices: tuple[torch.device, torch.device],
    dtype: torch.dtype,
) -> Iterator[Difference]:
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        _run_ours(base, trained, samples, devices[0], dtype, Path(name))
        gc.collect()
        torch.cuda.empty_cache()
        reference = _reference(base, trained, baseline, dtype, Path(name)).to(devices[1]).eval()
        for number, (tokens, is_target) in enumerate(samples):
            ids, ours = torch.from_numpy(tokens), load_file(Path(name, f"{number}.safetensors"))
            theirs = reference(input_ids=ids[None, :-1].to(devices[1])).logits[0].float().cpu()
            if theirs.shape != ours["logits"].shape:
                raise UserError(
                    f"--baseline has {theirs.shape[1]:,} tokens, and the model {base.args.vocab_size:,}."
                )
            loss = F.cross_entropy(theirs[is_target[1:]], ids[1:][is_target[1:]])
            error = (theirs - ours["logits"]).abs()
            figures = error.max(), error.mean(), (loss - ours["loss"]).abs(), theirs.std(-1).mean()
            yield Difference(len(tokens), *(figure.item() for figure in figures))
