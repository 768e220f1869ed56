"""The export command's work. Its arguments are checked before torch is imported."""

import shutil
from pathlib import Path

from finetune.errors import UserError, brief, log, nearest, need
from finetune.export.repository import Repository
from finetune.io.files import require_new

FORMATS = ("peft", "hf", "mistral", "gguf", "ollama")
_AS_GGUF = ("gguf", "ollama")
_QUANTIZED_BY_LLAMA_CPP = (
    *("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_0", "q4_1", "q4_k_s", "q4_k_m"),
    *("q5_0", "q5_1", "q5_k_s", "q5_k_m", "q6_k", "iq4_nl", "iq4_xs"),
)
_GGUF_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
# Maps each value of --dtype to GGUF's name for it.
GGUF_TYPES = {
    **{name: name for name in ("f16", "bf16", "q8_0", "f32")},
    **_GGUF_FLOATS,
    **{name: name for name in _QUANTIZED_BY_LLAMA_CPP},
}


def export_to(
    out: Path | None,
    format: str,
    model: str | None,
    checkpoint: Path | None,
    step: str | int | None,
    dtype: str | None,
    push: str | None = None,
    public: bool = False,
) -> None:
    """Exports a model to the path `out`, to the hub repository `push`, or to both."""
    dtype = dtype and dtype.lower()
    _check_arguments(out, format, dtype)
    if format in _AS_GGUF:
        need("gguf", f"--format {format}", "gguf")
    repository = None
    if push is not None:
        repository = Repository(push, public, format)
        repository.check()
    elif public:
        raise UserError("--public needs --push OWNER/NAME.")

    from finetune.checkpoint.locating import open_model
    from finetune.export.export import export, how_to_use
    from finetune.export.pushing import push_export
    from finetune.weights import privacy, provenance
    from finetune.weights.provenance import shareable
    from finetune.weights.tensors import FLOAT_DTYPES

    base, trained = open_model(model, checkpoint, step)
    gguf_type = GGUF_TYPES[dtype or "f16"]
    dtypes = {short: FLOAT_DTYPES[name] for name, short in _GGUF_FLOATS.items()}
    torch_dtype = dtypes.get(gguf_type) if dtype else None  # PyTorch has no quantised type
    made_by = provenance.of_export(base, trained) or {}
    if left_out := len(made_by.get("labels", {})) - len(shareable(made_by).get("labels", {})):
        log.warning(f"{left_out} label(s) hold a path, a login or a token, and are not exported.")
    if trained and trained.info.system_prompt and format != "mistral":
        log.info(
            "Every trained conversation had this system prompt, so the export holds it as its "
            f"default: {brief(trained.info.system_prompt)!r}"
        )
    if repository:
        push_export(repository, base, trained, out, torch_dtype, gguf_type)
        return
    assert out
    export(base, trained, format, out, dtype=torch_dtype, gguf_type=gguf_type)
    log.info(f"Wrote {out}")
    if left := privacy.find_leak(out, base, trained, made_by):
        log.warning(
            f"{left[0]} holds {left[1]}, from the text of the chat template, its variables or one "
            "of the base's files. Take it out before you share the export."
        )
    log.info("\n".join(how_to_use(format, out, out, base, trained)))


def _check_arguments(out: Path | None, format: str, dtype: str | None) -> None:
    if format not in FORMATS:
        raise UserError(f"--format {brief(format)} is unknown. {nearest(format, FORMATS)}")
    if dtype and dtype not in GGUF_TYPES:
        raise UserError(f"--dtype {brief(dtype)} is unknown. {nearest(dtype, GGUF_TYPES)}")
    if out:
        require_new(out, "--out")
    if dtype in ("q8_0", *_QUANTIZED_BY_LLAMA_CPP) and format not in _AS_GGUF:
        raise UserError(f"--dtype {dtype} needs --format gguf or ollama.")
    if dtype in _QUANTIZED_BY_LLAMA_CPP and not shutil.which("llama-quantize"):
        raise UserError(
            f"--dtype {dtype} needs llama.cpp's llama-quantize, which is not on PATH. Get it with "
            "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, or from "
            "https://github.com/ggml-org/llama.cpp/releases. --dtype q8_0 needs nothing."
        )
    if out and format == "gguf" and out.is_dir():
        raise UserError(f"--out: {out} is a folder. Name a file, such as {out / 'model.gguf'}.")
    if out and format == "ollama" and out.suffix == ".gguf":
        raise UserError(
            f"--out: --format ollama writes a folder. Name one, such as {out.with_suffix('')}."
        )
