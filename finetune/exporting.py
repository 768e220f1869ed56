"""The export command's work. Its arguments are checked before torch is imported."""

from pathlib import Path

from finetune.errors import UserError, brief, log, nearest
from finetune.files import require_new

FORMATS = ("peft", "hf", "mistral", "gguf")
# Each spelling that --dtype takes, with GGUF's.
GGUF_TYPES = {
    "f16": "f16",
    "bf16": "bf16",
    "q8_0": "q8_0",
    "f32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
}


def export_to(
    out: Path,
    format: str,
    model: str | None,
    checkpoint: Path | None,
    step: str | int,
    dtype: str | None,
) -> None:
    if format not in FORMATS:
        raise UserError(f"--format {brief(format)} is unknown. {nearest(format, FORMATS)}")
    if dtype and dtype not in GGUF_TYPES:
        raise UserError(f"--dtype {brief(dtype)} is unknown. {nearest(dtype, GGUF_TYPES)}")
    require_new(out, "--out")
    if dtype == "q8_0" and format != "gguf":
        raise UserError("--dtype q8_0 needs --format gguf.")
    if format == "gguf" and out.is_dir():
        raise UserError(f"--out: {out} is a folder. Name a file, such as {out / 'model.gguf'}.")

    import torch

    from finetune.weights.export import export
    from finetune.weights.trained import open_model

    base, trained = open_model(model, checkpoint, step)
    if dtype is None:
        export(base, trained, format, out)
    else:
        gguf_type = GGUF_TYPES[dtype]
        dtypes = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
        own_dtype = dtypes.get(gguf_type)  # PyTorch has no q8_0
        export(base, trained, format, out, dtype=own_dtype, gguf_type=gguf_type)
    log.info(f"Wrote {out}")
