"""Finds a model's tokenizer files, and opens, converts or copies them."""

import base64
import errno
import re
import shlex
import shutil
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from finetune.errors import UserError, brief, os_error_behind
from finetune.io.files import file_names, read_json
from finetune.io.hub import TOKENIZER_FILES, ModelFiles, matching

TokenizerChoice = Literal["auto", "mistral", "hf"]

V1_SIZE = 32000
V3_SIZE = 32768
TEMPLATES_FOLDER = "additional_chat_templates"  # those beside the default one, such as tool_use
_BUNDLED = {
    V1_SIZE: "tokenizer.model.v1",
    V3_SIZE: "mistral_instruct_tokenizer_240323.model.v3",
    131072: "tekken_240718.json",
}
_HF_FILES = ("tokenizer.json", "tokenizer_config.json")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_TEKKEN_FILES = ("tekken*.json",)
_MISTRAL_FILES = (*_TEKKEN_FILES, "*.model.v[0-9]*")
_LLAMA3_SPECIAL_COUNT = 256
_LLAMA3_SPECIAL = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}


def bundled(vocab_size: int) -> Path:
    return Path(str(resources.files("mistral_common") / "data" / _BUNDLED[vocab_size]))


def is_meta(params: dict[str, Any]) -> bool:
    """Returns whether a params.json is Meta's, which derives the sizes that Mistral's states."""
    return "multiple_of" in params and "hidden_dim" not in params


def mistral_tokenizer_file(
    files: ModelFiles, quiet: bool = True, tokenizer: TokenizerChoice = "auto"
) -> Path | None:
    """Returns Mistral's tokenizer file, or None if the model's is Hugging Face's or Meta's.

    A folder without any is refused unless `quiet`. Released runs took mistral-common's file of the
    same size there, and their exports still need it.
    """
    names = file_names(files.folder)
    versioned = matching(names, _TEKKEN_FILES) or matching(names, _MISTRAL_FILES)
    has_hf = bool(matching(names, _HF_FILES))
    if has_hf and tokenizer == "hf":
        return None
    if tokenizer == "mistral":
        has_hf = False
    if files.format == "hf":
        return files.folder / versioned[-1] if versioned and not has_hf else None
    params = read_json(files.config)
    size = params.get("vocab_size")
    if is_meta(params):
        return None
    if len(versioned) > 1:
        raise UserError(
            f"{files.folder} holds several tokenizers ({', '.join(versioned)}). "
            "Keep the model's own."
        )
    if versioned:
        return files.folder / versioned[0]
    if size == V1_SIZE and "tokenizer.model" in names:
        return files.folder / "tokenizer.model"
    if has_hf:
        return None
    if "tokenizer.model" in names:
        raise UserError(
            f"{files.folder / 'tokenizer.model'} has no version in its name, "
            f"and a {size}-token model is not v1. "
            "Rename it after the model's version, such as tokenizer.model.v3."
        )
    if size not in _BUNDLED:
        raise UserError(
            f"{files.folder} has no tokenizer. "
            "Copy the model's tokenizer.model.vN or tekken.json there."
        )
    if not quiet:
        guess = bundled(size)
        copy = shlex.join(["cp", str(guess), str(files.folder / _usual_name(guess))])
        raise UserError(
            f"{files.folder} has no tokenizer, and its size does not tell which version it needs. "
            "Copy the model's tokenizer.model.vN or tekken.json there. "
            f"If it is mistral-common's {guess.name}, run: {copy}"
        )
    return bundled(size)


def saved_template(files: ModelFiles, tokenizer: TokenizerChoice) -> str | None:
    """Returns the template that a model with only Mistral's tokenizer was tuned with.

    It takes the place of mistral-common's format, unless that was asked for.
    """
    path = files.folder / "chat_template.jinja"
    has_hf = any((files.folder / name).exists() for name in _HF_FILES)
    if tokenizer == "mistral" or files.format != "mistral" or has_hf or not path.exists():
        return None
    return path.read_text(encoding="utf-8")  # as transformers and servers read it


def has_vocabulary(folder: Path) -> bool:
    return bool(matching(file_names(folder), _VOCABULARY_FILES))


def hf_tokenizer_files(folder: Path) -> list[Path]:
    """Returns the tokenizer's files without Mistral's, which servers would prefer to them."""
    names = file_names(folder)
    excluded = matching(names, _MISTRAL_FILES)
    return [folder / name for name in matching(names, TOKENIZER_FILES) if name not in excluded]


def hf_tokenizer(folder: Path, model_folder: Path | None = None) -> Any:
    """Opens the folder's tokenizer. An adapter's `model_folder` has the config for its class."""
    names = file_names(folder)
    if not matching(names, TOKENIZER_FILES):
        raise UserError(
            f"{folder} has no tokenizer. "
            "Copy the model's tokenizer.json and tokenizer_config.json there."
        )
    try:
        if matching(names, _HF_FILES):
            return _from_hf_files(folder, names, (model_folder or folder) / "config.json")
        return _from_meta_file(folder / "tokenizer.model")
    except Exception as error:
        failure = os_error_behind(error)
        if failure and failure.errno in (errno.ENOSPC, errno.EDQUOT):  # of the temporary folder
            raise
        raise UserError(
            f"The tokenizer in {folder} can't be read ({brief(error)}). Get its files again."
        ) from error


def _from_hf_files(folder: Path, names: list[str], model_config: Path) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    config = PreTrainedConfig()
    if model_config.exists():
        model_type = read_json(model_config).get("model_type")
        if model_type in CONFIG_MAPPING:
            config = CONFIG_MAPPING[model_type]()
    # Seeing only its own files, transformers neither switches to mistral-common nor looks for
    # remote code.
    with tempfile.TemporaryDirectory() as alone:
        for name in matching(names, TOKENIZER_FILES):
            if not name.startswith("tekken"):
                Path(alone, name).symlink_to((folder / name).absolute())
        if (folder / TEMPLATES_FOLDER).is_dir():
            Path(alone, TEMPLATES_FOLDER).symlink_to((folder / TEMPLATES_FOLDER).absolute())
        tokenizer = AutoTokenizer.from_pretrained(alone, config=config, trust_remote_code=False)
    # A model with vision keeps its template in a file of its own.
    if not tokenizer.chat_template and "chat_template.json" in names:
        tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    return tokenizer


def as_hf_tokenizer(files: ModelFiles, tokenizer: TokenizerChoice = "auto") -> Any:
    """Returns the model's tokenizer as a transformers one, converted if it is Mistral's."""
    native = mistral_tokenizer_file(files, tokenizer=tokenizer)
    opened = from_mistral_file(native) if native else hf_tokenizer(files.folder)
    opened.chat_template = saved_template(files, tokenizer) or opened.chat_template
    return opened


def _usual_name(native: Path) -> str:
    if native.suffix == ".json":
        return "tekken.json"
    _, _, version = native.name.rpartition(".model")
    return f"tokenizer.model{version}"


def copy_tokenizer(
    files: ModelFiles,
    folder: Path,
    for_mistral: bool = False,
    tokenizer: TokenizerChoice = "auto",
) -> None:
    """Copies the tokenizer that training uses, and no other."""
    native = mistral_tokenizer_file(files, tokenizer=tokenizer)
    template = saved_template(files, tokenizer)
    if native is None:
        paths = hf_tokenizer_files(files.folder)
        if for_mistral:
            names = matching(file_names(files.folder), _MISTRAL_FILES)
            paths += [files.folder / name for name in names]
        for path in paths:
            shutil.copyfile(path, folder / path.name)
        for path in [] if template else (files.folder / TEMPLATES_FOLDER).glob("*.jinja"):
            (folder / TEMPLATES_FOLDER).mkdir(exist_ok=True)
            shutil.copyfile(path, folder / TEMPLATES_FOLDER / path.name)
    else:
        shutil.copyfile(native, folder / _usual_name(native))
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _from_meta_file(path: Path) -> Any:
    """Converts Meta's bare file: tiktoken ranks for Llama 3, or SentencePiece for Llama 2."""
    if re.match(rb"\S+ 0\r?\n", path.read_bytes()):
        return _from_tiktoken(path)
    return from_sentencepiece(path)


def from_mistral_file(path: Path) -> Any:
    """Converts Mistral's file to a transformers tokenizer, with its version's chat template."""
    from mistral_common.integrations.chat_templates.chat_templates import (
        convert_tokenizer_to_chat_template,
    )

    template = convert_tokenizer_to_chat_template(path)
    if path.suffix == ".json":
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        # Given no template, it would take one that lies beside the file.
        tokenizer = convert_tekken_tokenizer(str(path), chat_template=template)
        tokenizer.add_bos_token = True  # the converter leaves it to the chat template
        return tokenizer
    tokenizer = from_sentencepiece(path)
    tokenizer.chat_template = template
    return tokenizer


def _from_tiktoken(path: Path) -> Any:
    from tokenizers.processors import TemplateProcessing
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = {}
    for line in path.read_bytes().splitlines():
        token, rank = line.split()
        ranks[base64.b64decode(token)] = int(rank)

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks  # tiktoken's own loader caches by path, and would serve a stale file

    special = []
    for number in range(_LLAMA3_SPECIAL_COUNT):
        name = _LLAMA3_SPECIAL.get(number, f"reserved_special_token_{number}")
        special.append(f"<|{name}|>")
    bos, eos = special[:2]
    backend = Converter(str(path), extra_special_tokens=special).converted()
    backend.post_processor = TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, len(ranks))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos)


def _merges(model: Any, vocab: dict[str, int]) -> list[tuple[str, str]]:
    """Returns every way to make a piece of two others, in SentencePiece's order of preference."""

    def priority(merge: tuple[str, str]) -> tuple[float, int]:
        left, right = merge
        return -model.get_score(vocab[left + right]), -len(left)

    merges = []
    for piece in vocab:
        for cut in range(1, len(piece)):
            left, right = piece[:cut], piece[cut:]
            if left in vocab and right in vocab:
                merges.append((left, right))
    return sorted(merges, key=priority)


def from_sentencepiece(path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    model = SentencePieceProcessor(model_file=str(path))
    vocab = {model.id_to_piece(index): index for index in range(model.vocab_size())}
    merges = _merges(model, vocab)
    backend = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    # Only at the start: Mistral's templates write the space that follows a control token.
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
    control_pieces = [piece for piece, index in vocab.items() if model.is_control(index)]
    backend.add_special_tokens([AddedToken(piece, normalized=False) for piece in control_pieces])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
