"""Decides which tokenizer is a model's own, and opens it."""

import base64
import re
import shutil
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

from finetune.errors import UserError, brief, log
from finetune.files import read_json
from finetune.hub import TOKENIZER_FILES, ModelFiles, matching

V1_SIZE, V3_SIZE = 32000, 32768
_BUNDLED = {
    V1_SIZE: "tokenizer.model.v1",
    V3_SIZE: "mistral_instruct_tokenizer_240323.model.v3",
    131072: "tekken_240718.json",
}
_HF_FILES = ("tokenizer.json", "tokenizer_config.json")
_MISTRAL_FILES = ("tekken*.json", "*.model.v[0-9]*")
_LLAMA3_SPECIAL = {
    0: "begin_of_text", 1: "end_of_text", 4: "finetune_right_pad_id", 6: "start_header_id", 7: "end_header_id",
    8: "eom_id", 9: "eot_id", 10: "python_tag",
}  # fmt: skip


def bundled(vocab_size: int) -> Path:
    return Path(str(resources.files("mistral_common") / "data" / _BUNDLED[vocab_size]))


def is_meta(params: dict[str, Any]) -> bool:
    """Whether a params.json is Meta's, which derives the sizes that Mistral's states."""
    return "multiple_of" in params and "hidden_dim" not in params


def _names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def mistral_tokenizer_file(files: ModelFiles, quiet: bool = True) -> Path | None:
    """The file for mistral-common, or None where transformers reads this model's tokenizer."""
    names = _names(files.folder)
    versioned = matching(names, _MISTRAL_FILES[:1]) or matching(names, _MISTRAL_FILES)
    has_hf = matching(names, _HF_FILES)
    if files.format == "hf":
        return files.folder / versioned[-1] if versioned and not has_hf else None
    params = read_json(files.config)
    size = params.get("vocab_size")
    if is_meta(params):
        return None
    if len(versioned) > 1:
        raise UserError(
            f"{files.folder} holds several tokenizers ({', '.join(versioned)}). Keep the model's own."
        )
    if versioned:
        return files.folder / versioned[0]
    if size == V1_SIZE and "tokenizer.model" in names:
        return files.folder / "tokenizer.model"
    if has_hf:
        return None
    if "tokenizer.model" in names:
        raise UserError(
            f"{files.folder / 'tokenizer.model'} has no version in its name, and a {size}-token model is not v1. "
            "Rename it after the model's version, such as tokenizer.model.v3."
        )
    if size not in _BUNDLED:
        raise UserError(
            f"{files.folder} has no tokenizer. Copy the model's tokenizer.model.vN or tekken.json there."
        )
    if not quiet:
        log.warning(
            f"{files.folder} has no tokenizer, so mistral-common's {_BUNDLED[size]} is used, which has this model's "
            f"{size:,} tokens. Copy the model's own file there if it has another version."
        )
    return bundled(size)


def saved_template(files: ModelFiles) -> str | None:
    """The template that a model with only Mistral's tokenizer was tuned with, in place of mistral-common's format."""
    path = files.folder / "chat_template.jinja"
    is_ours = path.exists() and not any((files.folder / name).exists() for name in _HF_FILES)
    return path.read_text(encoding="utf-8") if is_ours and files.format == "mistral" else None


def hf_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    names = _names(folder)
    if not matching(names, TOKENIZER_FILES):
        raise UserError(
            f"{folder} has no tokenizer. Copy the model's tokenizer.json and tokenizer_config.json there."
        )
    try:
        if not matching(names, _HF_FILES):
            return _from_raw_model(folder / "tokenizer.model")
        # Seeing only its own files, transformers neither switches to mistral-common nor looks for remote code.
        with tempfile.TemporaryDirectory() as alone:
            for name in matching(names, TOKENIZER_FILES):
                if not name.startswith("tekken"):
                    Path(alone, name).symlink_to(folder / name)
            config = PreTrainedConfig()
            if "config.json" in names:
                from transformers import CONFIG_MAPPING

                kind = read_json(folder / "config.json").get("model_type")
                config = CONFIG_MAPPING[kind]() if kind in CONFIG_MAPPING else config
            tokenizer = AutoTokenizer.from_pretrained(alone, config=config, trust_remote_code=False)
        if (
            not tokenizer.chat_template and "chat_template.json" in names
        ):  # a model with vision keeps it there
            tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
        return tokenizer
    except Exception as error:
        raise UserError(
            f"The tokenizer in {folder} can't be read ({brief(error)}). Get its files again."
        ) from error


def _from_raw_model(path: Path) -> Any:
    """Meta ships a bare file: tiktoken ranks for Llama 3, SentencePiece for Llama 2."""
    content = path.read_bytes()
    if not re.match(rb"\S+ 0\r?\n", content):
        return from_sentencepiece(path)
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = {
        base64.b64decode(token): int(rank) for token, rank in map(bytes.split, content.splitlines())
    }

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks  # tiktoken's own loader caches by path, and would serve a stale file

    special = [f"<|{_LLAMA3_SPECIAL.get(n, f'reserved_special_token_{n}')}|>" for n in range(256)]
    backend = Converter(str(path), extra_special_tokens=special).converted()
    backend.post_processor = TemplateProcessing(
        single=f"{special[0]} $A", special_tokens=[(special[0], len(ranks))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=special[0], eos_token=special[1]
    )


def from_sentencepiece(path: Path) -> Any:
    """As a transformers tokenizer. Mistral's templates write the space that follows a control token."""
    from sentencepiece import SentencePieceProcessor
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    model = SentencePieceProcessor(model_file=str(path))
    vocab = {model.id_to_piece(index): index for index in range(model.vocab_size())}
    splits = [(piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    merges.sort(key=lambda pair: (-model.get_score(vocab["".join(pair)]), -len(pair[0])))
    backend = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", model.bos_id())]
    )
    backend.add_special_tokens(
        [AddedToken(p, normalized=False) for p, i in vocab.items() if model.is_control(i)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def as_hf_tokenizer(files: ModelFiles, template: str | None = None) -> Any:
    """The model's tokenizer as a transformers one, converted if it is Mistral's."""
    native = mistral_tokenizer_file(files)
    if native is None:
        tokenizer = hf_tokenizer(files.folder)
    elif native.suffix == ".json":
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(str(native))
        tokenizer.add_bos_token = True  # the converter leaves it to the chat template
    else:
        from mistral_common.integrations.chat_templates.chat_templates import (
            convert_tokenizer_to_chat_template,
        )

        tokenizer = from_sentencepiece(native)
        tokenizer.chat_template = convert_tokenizer_to_chat_template(native)
    tokenizer.chat_template = template or saved_template(files) or tokenizer.chat_template
    return tokenizer


def copy_tokenizer(
    files: ModelFiles, folder: Path, template: str | None = None, for_mistral: bool = False
) -> None:
    """Copies the tokenizer that training uses. Servers would prefer a file of Mistral's that lay beside it."""
    native, names = mistral_tokenizer_file(files), _names(files.folder)
    template = template or saved_template(files)
    if native is None:
        for name in matching(names, TOKENIZER_FILES):
            if for_mistral or name not in matching(names, _MISTRAL_FILES):
                shutil.copyfile(files.folder / name, folder / name)
    else:
        name = (
            "tekken.json"
            if native.suffix == ".json"
            else "tokenizer.model" + native.name.rpartition(".model")[2]
        )
        shutil.copyfile(native, folder / name)
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
