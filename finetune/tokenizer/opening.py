"""Opens the codec for a model."""

import shlex
from datetime import date
from pathlib import Path
from typing import Any

from finetune.config.schema import Config
from finetune.errors import UserError, brief, log
from finetune.io.files import DamagedFile, read_json, read_text
from finetune.io.hub import NOTES_FILE, UNSTATED_SIZE, ModelFiles, locate_folder
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.files import (
    V1_SIZE,
    V3_SIZE,
    TokenizerChoice,
    as_hf_tokenizer,
    hf_tokenizer,
    mistral_tokenizer_file,
    saved_template,
)
from finetune.tokenizer.hf_codec import HfCodec
from finetune.tokenizer.image_processor import ImageProcessor, has_image_processor, takes_no_images
from finetune.tokenizer.template import reserved_name_problem


def extension_advice(files: ModelFiles) -> str:
    stem = Path(files.name).name if files.on_hub else files.name
    old = shlex.quote(files.name)
    new = shlex.quote(f"{stem}-extended")
    return (
        "Run `finetune extend-model-vocab "
        f"--original_model_ckpt {old} --extended_model_ckpt {new}`, "
        f"then set model_id_or_path to {new}"
    )


def read_template(name: str) -> str:
    """Returns the chat template that `name` stands for: Jinja text, a file or a model."""
    if "{%" in name:
        return name
    try:
        if Path(name).is_file():
            return read_text(Path(name))
        tokenizer = hf_tokenizer(locate_folder(name)[0])
    except (UserError, UnicodeError, DamagedFile) as error:
        raise UserError(f"chat_template should be a UTF-8 Jinja file or a model. {error}") from None
    if not tokenizer.chat_template:
        raise UserError(
            f"chat_template: {name} has no chat template. "
            "Choose an instruct model, or a Jinja file."
        )
    return tokenizer.get_chat_template()


def open_codec(
    files: ModelFiles,
    template: str | dict[str, str] | None = None,
    today: date | None = None,
    template_kwargs: dict[str, Any] | None = None,
    tokenizer: TokenizerChoice = "auto",
    has_begun: bool = False,
    adapter: Path | None = None,
    processor_kwargs: dict[str, Any] | None = None,
) -> Codec:
    """Opens the model's codec. A conversation's template_kwargs override those given here.

    A run that `has_begun` on a Mistral folder without a tokenizer keeps the one that it had.
    `adapter` is the folder of an adapter whose tokenizer takes the place of the model's.
    """
    template_kwargs = template_kwargs or {}
    if problem := reserved_name_problem(template_kwargs):
        raise UserError(f"{problem}.")
    native = None
    if adapter is None:
        native = mistral_tokenizer_file(files, quiet=has_begun, tokenizer=tokenizer)
    if tokenizer == "mistral":  # which outranks a template in the model's folder
        _require_mistral_format(files, native, template)
        wants_mistral = True
    else:
        wants_mistral = tokenizer == "auto" and not (template or saved_template(files, tokenizer))
    codec: Codec
    if native and wants_mistral:
        from finetune.tokenizer.mistral_codec import MistralCodec

        codec = MistralCodec(native, extension_advice(files))
    else:
        origin = "chat_template" if template else files.name
        if adapter:
            opened = hf_tokenizer(adapter, model_folder=files.folder)
        else:
            opened = as_hf_tokenizer(files, tokenizer=tokenizer)
        notes = files.folder / NOTES_FILE
        new_tokens = range(*(read_json(notes) if notes.exists() else {}).get("new_tokens", [0]))
        today = today or date.today()
        codec = HfCodec(opened, template, today, origin, template_kwargs, new_tokens)
        if files.format == "hf" and not template:
            codec.has_mistral_twin = mistral_tokenizer_file(files, tokenizer="mistral") is not None
        if template:
            for mismatch in codec.mismatches():
                log.warning(f"chat_template {mismatch}.")
        if has_image_processor(files):
            codec.image_processor = ImageProcessor(files, processor_kwargs)
    if not has_image_processor(files):
        codec.why_no_images = takes_no_images(files)
    elif not codec.image_processor:
        codec.why_no_images = "Mistral's own tokenizer takes none here. Set tokenizer: hf"
    if processor_kwargs and codec.image_processor:
        codec.image_processor.check_kwargs()
    if processor_kwargs and not codec.image_processor:
        raise UserError(f"processor_kwargs is set, but {codec.why_no_images}.")
    if native:
        _require_same_size(files, native, codec)
    if unread := [str(name) for name in template_kwargs if name not in codec.template_names]:
        log.warning(
            f"chat_template_kwargs sets {brief(', '.join(unread))}, which this model's chat format "
            "doesn't read. Check the spelling, or remove it."
        )
    return codec


def codec_for(config: Config, files: ModelFiles) -> Codec:
    template = read_template(config.chat_template) if config.chat_template else None
    return open_codec(
        files,
        template,
        template_kwargs=config.chat_template_kwargs,
        tokenizer=config.tokenizer,
        processor_kwargs=config.processor_kwargs,
    )


def _require_mistral_format(files: ModelFiles, native: Path | None, template: object) -> None:
    if native is None:
        raise UserError(
            f"tokenizer is mistral, but {files.name} has no tekken.json or tokenizer.model.vN. "
            "Copy the model's own there, or set tokenizer to auto."
        )
    if template:
        raise UserError(
            "tokenizer is mistral, which has a chat format of its own and can't use a chat "
            "template. Set tokenizer to auto, or remove chat_template."
        )


def _require_same_size(files: ModelFiles, native: Path, codec: Codec) -> None:
    """Refuses another version's file, which would shift the id of every token."""
    size = files.vocab_size()
    if size in (codec.size, UNSTATED_SIZE):
        return
    remedy = "Use the model's own file"
    if size == V1_SIZE and codec.size == V3_SIZE:
        remedy = extension_advice(files)
    raise UserError(f"{native} has {codec.size:,} tokens, and the model {size:,}. {remedy}.")
