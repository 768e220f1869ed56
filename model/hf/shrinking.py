"""A config of the same architecture that is small enough to run on a CPU in moments.

It keeps every layer, and each head's width. Any other large number becomes small, known to us or
not: a window or a threshold must lie within the proof's short samples, or it would prove nothing.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

from model.hf.stock import Settings, is_wrapper

VOCABULARY = 128
PLAIN_TOKENS = 97  # after the first three. The ids above them are for an image's markers.
_HIDDEN = 64
_WIDTH = 32
_LENGTH = 8
_POSITIONS = 128
_POSITIONS_WITH_IMAGES = 2**16
_SMALL = 16  # no number up to this changes, but for counts of heads and experts
_EXPERTS = 4
_SOFTCAP = 2.0

EXPERT_COUNT = re.compile(r"(num|n)_(local_|routed_)?experts$")
CHOSEN_EXPERTS = re.compile(r"experts_per_tok|top_k_experts|^moe_(k|top_?k)$|selected_experts")
_EXPERT_GROUPS = re.compile(r"^n_group$|topk_group|expert_group|group_topk")
_HEADS = re.compile(r"heads(_per_layer)?$|^n_head$|(^|_)n_groups$|^o_groups$|query_groups")
_VOCABULARY = re.compile(r"vocab_size(_per_layer_input)?$")
_HIDDEN_KEYS = ("hidden_size", "n_embd", "d_model", "n_embed", "emb_dim")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_POSITION_KEYS = re.compile(
    r"^max_position|^n_positions|^n_ctx|^max_seq_len|^max_target_pos|^model_max_len"
)
_KEPT = re.compile(
    r"layer(?!_input)|head_?dim|head_size|dim_head|d_head|kv_channels|rotary_dim|section|theta|"
    r"factor|beta_|seed|scalar|scale_emb|multiplier|limit|first_k|_idxs$|indices$|num_blocks"
)
_LENGTHS = re.compile(r"window|chunk|block_size|topk|floor|budget|compress|extent|len(gth)?$")
_WIDTHS = re.compile(r"size|dim|rank|width|_inner$|^dff$|^d_|_d_")
# Mamba's heads must make up its inner width.
_MAMBA_HEADS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_expand"),
    ("n_mamba_heads", "mamba_headdim", "mamba_expand"),
    ("num_heads", "head_dim", "expand"),
)


def text_settings(settings: Settings) -> Settings:
    return settings["text_config"] if is_wrapper(settings) else settings


def _entries(section: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each key of a nested config, with the mapping that has it."""
    if isinstance(section, dict):
        for key, value in section.items():
            if isinstance(value, dict):
                yield from _entries(value)
            else:
                yield section, key


def _first_present(text: Settings, keys: tuple[str, ...]) -> int:
    return next((text[key] for key in keys if isinstance(text.get(key), int)), _HIDDEN)


class _Shrinker:
    def __init__(self, text: Settings, keeps_head_width: bool) -> None:
        counts: set[int] = set()
        for section, key in _entries(text):
            if _HEADS.search(str(key)):
                values = section[key] if isinstance(section[key], list) else [section[key]]
                counts.update(count for count in values if type(count) is int and count > 1)
        # Powers of two in the same order, so that whatever divided still does.
        self.heads = {count: min(2**rank, 8) for rank, count in enumerate(sorted(counts), 1)}
        self.vocabulary = text.get("vocab_size")
        self.real_hidden = _first_present(text, _HIDDEN_KEYS)
        self.hidden = _HIDDEN
        if keeps_head_width:
            heads = _first_present(text, ("num_attention_heads", "n_head", "n_heads", "num_heads"))
            self.hidden = self.real_hidden // heads * self.heads.get(heads, heads)

    def value(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.value(key, member) for member in value]
        if isinstance(value, float) and "soft" in key and "cap" in key:
            return _SOFTCAP
        if isinstance(value, float) and _LENGTHS.search(key) and value > _SMALL:
            return float(_LENGTH)
        if type(value) is not int:
            return value
        return self._number(key, value)

    def _number(self, key: str, number: int) -> int:
        if key.endswith(("token_id", "token_index", "token_ids")):
            return number % 3 if key.startswith(("pad", "bos", "eos")) else number + VOCABULARY
        if _VOCABULARY.search(key):
            return VOCABULARY if number >= (self.vocabulary or 0) else VOCABULARY - _LENGTH
        if _HEADS.search(key):
            return self.heads.get(number, number)
        if EXPERT_COUNT.search(key):
            return min(number, _EXPERTS)
        if CHOSEN_EXPERTS.search(key):
            return min(number, 2)
        if _EXPERT_GROUPS.search(key):
            return min(number, 1)
        if _POSITION_KEYS.search(key):
            return _POSITIONS
        if number == self.real_hidden and (key in _HIDDEN_KEYS or _is_width(key)):
            return self.hidden
        if number <= _SMALL or _KEPT.search(key):
            return number
        return _WIDTH if _is_width(key) else _LENGTH


def _is_width(key: str) -> bool:
    return bool(_WIDTHS.search(key)) and not _LENGTHS.search(key) and not _KEPT.search(key)


def exact_length(settings: Settings) -> int | None:
    """Returns the length past which RoPE depends on a micro-batch's longest sample, if any."""
    text = text_settings(settings)
    lengths = []
    for section, key in _entries(text):
        if key == "rope_type" and section[key] == "longrope":
            lengths.append(section.get(_ORIGINAL_LENGTH) or text[_ORIGINAL_LENGTH])
        elif key == "rope_type" and "dynamic" in str(section[key]):
            lengths.append(text["max_position_embeddings"])
    return min(lengths, default=None)


def _shrunken(settings: Settings, keeps_head_width: bool) -> Settings:
    real = text_settings(settings)
    small = copy.deepcopy(settings)
    text = text_settings(small)
    shrinker = _Shrinker(real, keeps_head_width)
    for section, key in _entries(text):
        section[key] = shrinker.value(str(key), section[key])
        if key == _ORIGINAL_LENGTH and exact_length(settings):
            section[key] = _POSITIONS  # the backbone sees to that threshold itself
    for heads, width, expansion in _MAMBA_HEADS:
        if text.get("mamba_d_ssm") and heads in text:
            text[width] = text["mamba_d_ssm"] // text[heads]
        elif all(isinstance(text.get(key), int) for key in (heads, width, expansion)):
            text[width] = text[expansion] * shrinker.hidden // text[heads]
    if text is not small:
        for key in small.keys() & text.keys() - {"model_type", "architectures"}:
            if small[key] == real[key]:
                small[key] = text[key]
        for section, key in _entries(small):  # a tower's output has the language model's width
            if "out" in str(key) and section[key] == shrinker.real_hidden:
                section[key] = shrinker.hidden
        for key in small:
            if key.endswith(("token_id", "token_index")) and key not in text:
                small[key] = shrinker.value(key, small[key])
    return small


def shrunken(settings: Settings) -> list[Settings]:
    """Returns small configs to try in turn: some models' heads must fill the hidden size."""
    return [_shrunken(settings, keeps_head_width) for keeps_head_width in (False, True)]


def with_room_for_images(small: Settings, real: Settings) -> tuple[Settings, dict[int, int]]:
    """Returns a shrunken config that takes samples with images, and its ids for the real ones."""
    small = copy.deepcopy(small)
    special: dict[int, int] = {}
    for key, token in real.items():
        is_marker = key.endswith(("token_id", "token_index")) and type(token) is int
        if is_marker and not key.startswith(("pad", "bos", "eos")):
            small[key] = special.setdefault(token, 3 + PLAIN_TOKENS + len(special))
    for section, key in _entries(text_settings(small)):
        is_limit = _POSITION_KEYS.search(str(key)) or key == _ORIGINAL_LENGTH
        if is_limit and section[key] == _POSITIONS:
            section[key] = _POSITIONS_WITH_IMAGES
    return small, special


def with_layers(settings: Settings, depth: int, layers: Sequence[int]) -> Settings:
    """Returns a config of `depth` blocks with only these. They may then be of other kinds."""
    small = copy.deepcopy(settings)
    text = text_settings(small)
    for key, value in text.items():
        if key in _DEPTH_KEYS and value == depth:
            text[key] = len(layers)
        elif isinstance(value, list | tuple) and len(value) == depth:
            text[key] = [value[layer] for layer in layers]
        elif key == "num_kv_shared_layers" and value:  # the last so many
            text[key] = sum(layer >= depth - value for layer in layers)
        elif key == "per_layer_config" and value:
            own = {int(layer): each for layer, each in value.items()}
            text[key] = {str(new): own[old] for new, old in enumerate(layers) if old in own}
    return small


def with_every_expert_chosen(settings: Settings, vocabulary: int) -> Settings:
    """Returns a config of the real widths, with a small vocabulary and only top-k experts."""
    small = copy.deepcopy(settings)
    text = text_settings(small)
    chosen = [text[key] for key in text if CHOSEN_EXPERTS.search(key) and type(text[key]) is int]
    for key, value in text.items():
        if type(value) is not int:
            continue
        if _VOCABULARY.search(key):
            text[key] = vocabulary
        elif key == "pad_token_id":
            text[key] = 0
        elif EXPERT_COUNT.search(key) and chosen:
            text[key] = max(*chosen, 2)
        elif _EXPERT_GROUPS.search(key):
            text[key] = 1
    return small
