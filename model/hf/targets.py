"""Which of a transformers model's projections lora.targets chooses."""

import re
from collections.abc import Collection

from model.args import ALL_LINEAR

_QUERY = ("wq", "q_proj")
_KEY = ("wk", "k_proj")
_VALUE = ("wv", "v_proj")
_OUTPUT = ("wo", "o_proj")
_GATE = ("w1", "gate_proj")
_DOWN = ("w2", "down_proj")
_UP = ("w3", "up_proj")
_ROLES = (_QUERY, _KEY, _VALUE, _OUTPUT, _GATE, _DOWN, _UP)
COMMON_NAMES = tuple(name for role in _ROLES for name in role)

# By the end of a module's name, what it does. One that does several things takes all their names.
_MEANINGS = {
    **{name: (role,) for role in _ROLES for name in role},
    **dict.fromkeys(("qkv_proj", "query_key_value", "c_attn", "Wqkv"), (_QUERY, _KEY, _VALUE)),
    **dict.fromkeys(("q_a_proj", "q_b_proj"), (_QUERY,)),
    **dict.fromkeys(("kv_a_proj_with_mqa", "kv_b_proj"), (_KEY, _VALUE)),
    **dict.fromkeys(("self_attn.out_proj", "attn.out_proj", "attn.c_proj", "dense"), (_OUTPUT,)),
    "gate_up_proj": (_GATE, _UP),
    **dict.fromkeys(("c_fc", "fc1", "dense_h_to_4h"), (_GATE,)),
    **dict.fromkeys(("mlp.c_proj", "fc2", "dense_4h_to_h"), (_DOWN,)),
}
# PEFT loads no adapter for this module of these types.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_MAMBA_OUTPUT = "out_proj"
_LLAMA_LIKE = re.compile(r".*\.layers\.(\d+)\.(self_attn|mlp)\.(\w+_proj)(\.lora\..*)")


def ends_with(module: str, name: str) -> bool:
    """As PEFT matches."""
    return module == name or module.endswith(f".{name}")


def _roles(module: str) -> tuple[tuple[str, str], ...]:
    for name, roles in _MEANINGS.items():
        if ends_with(module, name):
            return roles
    return ()


def is_chosen(module: str, names: Collection[str]) -> bool:
    if ALL_LINEAR in names or any(ends_with(module, name) for name in names):
        return True
    roles = _roles(module)
    return bool(roles) and all(set(role) & set(names) for role in roles)


def has_effect(name: str, chosen: Collection[str]) -> bool:
    for module in chosen:
        if ends_with(module, name) or any(name in role for role in _roles(module)):
            return True
    return name == ALL_LINEAR


def peft_refuses(module: str, model_type: str) -> bool:
    return model_type in _MAMBA_TYPES and ends_with(module, _MAMBA_OUTPUT)


def native_name(adapter: str) -> str:
    """What the native backbone calls this parameter, where the layers are named as Llama's."""
    match = _LLAMA_LIKE.fullmatch(adapter)
    if not match:
        return adapter
    layer, section, own, part = match.groups()
    short = {theirs: ours for ours, theirs in _ROLES}.get(own, own)
    section = "attention" if section == "self_attn" else "feed_forward"
    return f"layers.{layer}.{section}.{short}{part}"
