"""Merges an adapter into a base, where each may be given as mistral-finetune takes them."""

from dataclasses import replace
from pathlib import Path

from finetune.checkpoint import format, locating
from finetune.errors import UserError, log
from finetune.export import hf
from finetune.export.export import export
from finetune.io.files import atomic, require_space
from finetune.io.hub import Format, ModelFiles, locate
from finetune.weights import mistral, provenance
from finetune.weights.merge import Provenance, Trained, merged, merged_tensors
from finetune.weights.opening import open_files
from finetune.weights.quantized.schemes import refuse_quantized_tensors
from finetune.weights.record import at_recorded_commit
from finetune.weights.tensors import Tensors, open_tensors, total_bytes, write_safetensors


def merge_files(model: str, adapter: Path, out: Path, scaling: float | None) -> float | None:
    """Writes the merged model as a file or a folder, in the base's format. Returns the scaling."""
    place = locating.find(adapter)
    if out.suffix in (".pth", ".pt", ".bin"):
        raise UserError(
            f"--dump_ckpt: the output is safetensors, so name it {out.with_suffix('.safetensors')}."
        )
    if _is_bare_file(Path(model)):
        return _merge_bare_files(model, place, out, scaling)

    info = locating.recorded_info(place)
    model = at_recorded_commit(model, info.base, info.base_record)
    prefer = "hf" if info.backbone == "transformers" else info.base_format
    base = open_files(_files_of(model, prefer), info.backbone)
    base = locating.fitting_base(place, base)
    trained = _with_scaling(locating.read(place, base), scaling)
    is_folder = out.suffix != ".safetensors"
    trained.check_base(base, tokenizer=is_folder)
    made_by = provenance.of_export(base, trained)
    if is_folder:
        export(base, trained, base.files.format, out)
    elif mistral.is_format_of(base):
        _write_file(out, mistral.file_tensors(base, merged(base, trained)), made_by)
    else:
        _write_file(out, hf.file_tensors(base, merged(base, trained), trained.towers), made_by)
    return trained.info.scaling


def _is_bare_file(path: Path) -> bool:
    has_config = any((path.parent / name).exists() for name in ("params.json", "config.json"))
    return path.is_file() and not has_config


def _merge_bare_files(model: str, place: Path, out: Path, scaling: float | None) -> float | None:
    """Merges without a config. The head size is unknown, so both keep Mistral's order of rows."""
    adapter_file = place
    if not place.is_file():
        adapter_file = place / "consolidated" / mistral.ADAPTER_FILE
    trained = _with_scaling(mistral.read_adapter(adapter_file, head_dim=None), scaling)
    weights = open_tensors(Path(model))
    refuse_quantized_tensors(weights, model)
    trained.check_shapes(weights, model)
    made_by = trained.provenance
    if (place / format.MANIFEST).exists():  # which may have been evaluated since
        made_by = locating.provenance_of_checkpoint(place)
    tensors = merged_tensors(weights, mistral.projection_weights(weights), trained)
    _write_file(out, tensors, made_by)
    return trained.info.scaling


def _files_of(model: str, prefer: Format | None) -> ModelFiles:
    """Locates a model. A weights file stands for its folder, and outranks other weights there."""
    path = Path(model)
    if not path.is_file():
        return locate(model, prefer=prefer)
    files = locate(str(path.parent), prefer=prefer)
    if path.name in files.weights:
        return files
    if path.name.startswith(("model", "pytorch_model")):
        files = replace(files, format="hf")
    return replace(files, weights=(path.name,))


def _with_scaling(trained: Trained, scaling: float | None) -> Trained:
    if not scaling:
        return trained
    recorded = trained.info.scaling
    if recorded not in (None, scaling):
        log.warning(
            f"{trained.origin} was trained with a scaling of {recorded:g}, not {scaling:g}."
        )
    return replace(trained, info=replace(trained.info, scaling=scaling))


def _write_file(out: Path, tensors: Tensors, made_by: Provenance | None) -> None:
    require_space(out, total_bytes(tensors), "the model")
    with atomic(out, new=True) as file:
        write_safetensors(file, tensors, provenance.as_metadata(made_by))
