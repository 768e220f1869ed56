"""Writes a GGUF file a tensor at a time, and has llama-quantize make the smaller types."""

import math
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from finetune.errors import UserError, brief, log
from finetune.export.gguf.description import Architecture, add_vocabulary
from finetune.export.gguf.native import NativeArchitecture
from finetune.io.files import atomic, require_space, scratch
from finetune.weights.base import BaseModel
from finetune.weights.families import FAMILIES
from finetune.weights.merge import Trained, unrounded
from finetune.weights.native import NativeModel
from finetune.weights.quantized import declared
from finetune.weights.rounding import CHUNK, StochasticRounding
from finetune.weights.served import ServingConfig
from finetune.weights.tensors import Lazy

Kind: Any = gguf.GGMLQuantizationType

_DIRECT_TYPES = ("f32", "f16", "bf16", "q8_0")  # these need no llama-quantize
_SIXTEEN_BITS = {Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_ALWAYS_FLOAT32 = ("ffn_gate_inp", "ssm_conv1d", ".bias")
_EXPERTS = "_exps.weight"
_Q8_BLOCK = 32  # numbers in a row that share a scale


def architecture_of(base: BaseModel) -> Architecture:
    """Describes a model from its config, and refuses one that llama.cpp would run wrongly."""
    if isinstance(base, NativeModel):
        return NativeArchitecture(base)
    # Only a model of that backbone pays for importing transformers.
    from finetune.export.gguf.stock import ARCHITECTURES
    from finetune.weights.transformers_model import TransformersModel

    assert isinstance(base, TransformersModel)
    family = base.text_settings["model_type"]
    if family in FAMILIES:
        return NativeArchitecture(NativeModel(base.files, base.table_changes), trained_on=base)
    if family not in ARCHITECTURES:
        raise UserError(
            f"GGUF export does not know the architecture {brief(family)}. Export with --format hf, "
            "and give that folder to llama.cpp's convert_hf_to_gguf.py."
        )
    return ARCHITECTURES[family](base)


@dataclass(frozen=True)
class GgufModel:
    base: BaseModel
    trained: Trained | None
    architecture: Architecture
    served: ServingConfig
    title: str
    metadata: dict[str, str]

    def write(self, out: Path, wanted: str) -> None:
        """Writes the file atomically. `wanted` is llama.cpp's name for the type, in lower case."""
        with atomic(out, new=True) as path:
            if wanted in _DIRECT_TYPES:
                self._write_directly(out, path, wanted)
                return
            with scratch(out.resolve().with_suffix(".f16")) as wide:
                kinds = self._write_directly(out, wide, "f16", room_for=1.5)
                _quantize(wide, path, wanted, has_mxfp4=Kind.MXFP4 in kinds.values())

    def _write_directly(
        self, out: Path, path: Path, wanted: str, room_for: float = 1
    ) -> dict[str, Any]:
        """Writes `path`, and returns each tensor's type. It needs `room_for` times that space."""
        tensors = self.architecture.file_tensors(unrounded(self.base, self.trained))
        kinds = {name: self._kind(name, lazy, wanted) for name, lazy in tensors.items()}
        byte_shapes = {
            name: gguf.quant_shape_to_byte_shape(tensors[name].shape, kind)
            for name, kind in kinds.items()
        }
        size = sum(math.prod(shape) for shape in byte_shapes.values())
        require_space(out, int(room_for * size), "the GGUF file")

        writer = gguf.GGUFWriter(path, self.architecture.name)
        writer.add_name(self.title)
        for key, text in self.metadata.items():
            writer.add_string(key, text)
        file_type = "ALL_F32" if wanted == "f32" else f"MOSTLY_{wanted.upper()}"
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self.architecture.add_settings(writer)
        add_vocabulary(writer, self.served, self.base.backbone.vocab_size, self.architecture.name)
        for name, shape in byte_shapes.items():
            writer.add_tensor_info(
                name,
                tensor_shape=shape,
                tensor_dtype=np.dtype(np.uint8),
                tensor_nbytes=math.prod(shape),
                raw_dtype=kinds[name],
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, lazy in tensors.items():
            is_trained = self.trained is not None and lazy.dtype == torch.float32
            encoded = _encoded(lazy, kinds[name], StochasticRounding(name) if is_trained else None)
            writer.write_tensor_data(encoded.view(_CheckedArray))
            del encoded  # before the next one is made
        writer.close()
        return kinds

    def _kind(self, name: str, lazy: Lazy, wanted: str) -> Any:
        if wanted == "f32" or len(lazy.shape) == 1 or any(part in name for part in _ALWAYS_FLOAT32):
            return Kind.F32
        is_mxfp4 = isinstance(declared.scheme(self.base.config), declared.Mxfp4)
        is_as_stored = lazy.dtype != torch.float32
        if is_as_stored and name.endswith(_EXPERTS) and is_mxfp4:
            return Kind.MXFP4  # which holds them exactly, in a quarter of the room
        if wanted == "q8_0" and lazy.shape[-1] % _Q8_BLOCK:
            return Kind.F16
        return Kind[wanted.upper()]


class _CheckedArray(np.ndarray):
    """An array that reports failed writes. NumPy's tofile hides their cause, or the failure."""

    def tofile(self, fid: Any, sep: str = "", format: str = "") -> None:
        fid.write(self.data)


def _encoded(lazy: Lazy, kind: Any, rounding: StochasticRounding | None) -> np.ndarray:
    """Returns the tensor's bytes, by row. Only a few rows are widened at a time.

    Q8_0 takes the nearest value. Its grid is not the base's, so that is right on average already,
    and stochastic rounding would double its noise.
    """
    rows = lazy.load().reshape(-1, lazy.shape[-1])
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(CHUNK // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].contiguous()
        if dtype := _SIXTEEN_BITS.get(kind):
            narrow = rounding.to(chunk, dtype) if rounding else chunk.to(dtype)
            numbers = narrow.view(torch.int16).numpy()
        else:
            numbers = gguf.quantize(chunk.float().numpy(), kind)
        encoded[start : start + step] = numbers.view(np.uint8)
    return encoded


def _quantize(wide: Path, out: Path, wanted: str, has_mxfp4: bool) -> None:
    log.info(f"Quantising to {wanted} with llama-quantize.")
    kept = ["--tensor-type", f"{_EXPERTS}=mxfp4"] if has_mxfp4 else []
    program = shutil.which("llama-quantize")
    assert program  # the command has looked for it
    done = subprocess.run(
        [program, *kept, wide, out, wanted], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        causes = [line for line in done.stderr.splitlines() if "fail" in line or "error" in line]
        cause = causes[0] if causes else f"exit status {done.returncode}"
        raise UserError(
            f"{program} could not make {wanted} ({brief(cause)}). Install a newer llama.cpp, or "
            "give --dtype q8_0."
        )
