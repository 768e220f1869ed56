"""A model as transformers builds it, without its weights, and where its parts are."""

import copy
import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.models.auto import modeling_auto

from model.parameters import stored_buffers

Settings = dict[str, Any]  # a config, as transformers' `to_dict` gives it

_BY_POSITION = re.compile(r"position|pos_e|wpe|(attn|attention)\.bias$")  # tensors' names
_PERIODS = re.compile(r"every|period|interval|freq|step|block_size|pattern")  # keys, of layers
_TOWER_DEPTH = re.compile(r"^depth$|num_hidden_layers$")
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")
_ARITHMETIC = re.compile(r"arange|clamp|log|(__r)?(add|sub|mul|div|pow)(__)?")


class Unsupported(Exception):
    """Says, as a clause, what of the model we can't run."""


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers, whose advice is about its own way to run a model."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class _QuickOnMeta(TorchFunctionMode):
    """Saves most of a meta model's time, which goes to operators whose meta forms are Python.

    It skips random fills, and works out the shape of each piece of arithmetic only once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[str, tuple[torch.Size, torch.dtype]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _RANDOM_FILLS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        if not _ARITHMETIC.fullmatch(name):
            return func(*args, **kwargs)
        operands = [
            (each.shape, each.dtype, each.device) if isinstance(each, Tensor) else each
            for each in (*args, *kwargs.values())
        ]
        call = repr([name, list(kwargs), operands, torch.get_default_dtype()])
        if call in self.results:
            shape, dtype = self.results[call]
            return torch.empty(shape, dtype=dtype, device="meta")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self.results[call] = result.shape, result.dtype
        return result


def plain_form(function: Any) -> Any:
    """Returns a modeling module's function without the wrappers that choose a tuned kernel."""
    function = inspect.unwrap(function)
    if isinstance(function, nn.Module):  # as it is where the `kernels` package is installed
        return plain_form(inspect.getclosurevars(function.forward).nonlocals["func"])
    return function


def has_same_code(function: Any, original: Any) -> bool:
    """Returns whether both are plain functions that compute the same, or are one object."""
    if not (inspect.isfunction(function) and inspect.isfunction(original)):
        return function is original
    parts = attrgetter("co_code", "co_names", "co_consts")
    has_same_defaults = function.__defaults__ == original.__defaults__
    return has_same_defaults and parts(function.__code__) == parts(original.__code__)


def is_wrapper(settings: Settings) -> bool:
    return isinstance(settings.get("text_config"), dict)


def class_name(settings: Settings) -> str | None:
    """Returns the model's class. A multimodal checkpoint has its wrapper's names, so that wins."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(settings["model_type"])
    seeing = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(settings["model_type"])
    if is_wrapper(settings):
        return seeing or causal
    return causal or seeing


def full_model(settings: Settings, dtype: torch.dtype, attention: str = "eager") -> Any:
    """Builds the model on the meta device, ignoring any remote kernel that the config names."""
    kind = getattr(transformers, str(class_name(settings)))
    with quietly():
        config = transformers.CONFIG_MAPPING[settings["model_type"]](**copy.deepcopy(settings))
    with quietly(), torch.device("meta"), _QuickOnMeta():
        model = kind._from_config(
            config, dtype=dtype, attn_implementation=attention, experts_implementation="eager"
        )
    return model.eval()


def language_model(
    settings: Settings,
    dtype: torch.dtype,
    attention: str = "eager",
    first_blocks: int | None = None,
) -> Any:
    """Builds the model without the parts that text never reaches, such as vision towers."""
    model = None
    if is_wrapper(settings):
        with suppress(Exception):  # whatever a tower raises of a depth that doesn't suit it
            model = full_model(_with_short_towers(settings), dtype, attention)
    if model is None:
        model = full_model(settings, dtype, attention)
    if is_wrapper(settings):
        towers, _ = _towers_and_language_model(model)
        _remove(model, towers)
    if first_blocks:
        _keep_first_blocks(model, first_blocks)
    return model


def vision_model(settings: Settings, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """Builds the model with only the modules that images reach first, and returns their names."""
    try:
        model = full_model(settings, dtype, "sdpa")
    except ValueError:  # a part of it has no such attention
        model = full_model(settings, dtype)
    towers, language = _towers_and_language_model(model)
    kept = [name for name in towers if "audio" not in name]
    if not kept:
        raise Unsupported("it has no vision tower")
    head = name_of(model, model.get_output_embeddings())
    _remove(model, [head, language, *(name for name in towers if name not in kept)])
    return model, kept


def _with_short_towers(settings: Settings) -> Settings:
    """Returns the config with one block in each tower, which is quicker to build and remove."""
    short = dict(settings)
    for name in ("vision_config", "audio_config"):
        if isinstance(tower := settings.get(name), dict):
            depths = [key for key in tower if _TOWER_DEPTH.search(key) and type(tower[key]) is int]
            short[name] = tower | dict.fromkeys(depths, 1)
    return short


def name_of(model: nn.Module, part: nn.Module | None) -> str:
    for name, module in model.named_modules():
        if module is part:
            return name
    raise Unsupported("it has no embedding or no head")


def _towers_and_language_model(model: Any) -> tuple[list[str], str]:
    """Returns the names of the modules that text never reaches, and of the language model."""
    head = model.get_output_embeddings()
    towers = []
    path: list[str] = []
    module = model
    for step in name_of(model, model.get_input_embeddings()).split("."):
        config = getattr(module, "config", model.config)
        if getattr(config, "text_config", None) is None:
            break  # this is the language model
        for name, child in module.named_children():
            if name != step and head not in child.modules() and list(child.parameters()):
                towers.append(".".join([*path, name]))
        path.append(step)
        module = getattr(module, step)
    return towers, ".".join(path)


def _remove(model: nn.Module, names: list[str]) -> None:
    for name in names:
        put(model, name, None)


def put(model: nn.Module, name: str, module: nn.Module | None) -> None:
    """Sets a module by its name. Unlike `set_submodule`, it may put or replace None."""
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, module)


def block_lists(module: nn.Module, prefix: str = "") -> dict[str, nn.ModuleList]:
    """Returns the outermost lists of modules that have linear layers, by name."""
    found: dict[str, nn.ModuleList] = {}
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            found |= block_lists(child, f"{prefix}{name}.")
        elif len(child) and all(_is_block(block) for block in child):
            found[prefix + name] = child
    return found


def _is_block(module: nn.Module) -> bool:
    has_matrix = any(parameter.ndim > 1 for parameter in module.parameters())
    return has_matrix and any(True for _ in module.children())


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    lists = block_lists(model).items()
    return {f"{name}.{n}": block for name, members in lists for n, block in enumerate(members)}


def _keep_first_blocks(model: nn.Module, count: int) -> None:
    lists = block_lists(model)
    for name in reversed(list(blocks_of(model))[count:]):
        members, _, number = name.rpartition(".")
        del lists[members][int(number)]


def kinds_of_blocks(model: Any) -> list[str]:
    """Returns a text for each block, which is the same for two that differ only in their place."""
    blocks = blocks_of(model)
    settings = vars(model.config.get_text_config())
    lists = [value for value in settings.values() if isinstance(value, list | tuple)]
    kinds = []
    for layer, (path, block) in enumerate(blocks.items()):
        # Findings go by a module's name, so each list of blocks needs a place in the proof.
        traits: list[object] = [path.rpartition(".")[0]]
        traits += [values[layer] for values in lists if len(values) == len(blocks)]
        traits += [parameter.shape for parameter in block.parameters()]
        for module in block.modules():
            for name, value in vars(module).items():
                is_number_of_layer = name.endswith(("idx", "index", "_id", "layer_number"))
                if isinstance(value, int | float | str | None) and not is_number_of_layer:
                    traits.append(value)
        kinds.append(repr(traits))
    return kinds


def blocks_for_every_kind(model: Any, kinds: list[str]) -> int:
    """Returns how many blocks, from the first, it takes to have each of the model's `kinds`."""
    marked = _marked_layers(vars(model.config.get_text_config()), len(blocks_of(model)))
    return max([*map(kinds.index, kinds), *marked], default=0) + 1


def _marked_layers(settings: Settings, count: int) -> list[int]:
    """Returns the layers that the loop around the blocks may treat apart, which no block shows."""
    marked = []
    for key, value in settings.items():
        if isinstance(value, list | tuple) and "layer" in key and len(value) < count:
            marked += [layer for layer in value if type(layer) is int]
        elif type(value) is int and _PERIODS.search(key):
            marked.append(value)
    return [layer for layer in marked if layer < count]


def max_positions(model: Any) -> int | None:
    """Returns the length of learned position embeddings, or None: RoPE has no hard limit."""
    config = model.config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if stated and _BY_POSITION.search(name) and max(tensor.shape, default=0) >= stated:
            return stated
    return None


def derived_buffers(model: Any) -> dict[str, Tensor]:
    """Computes the buffers that no file holds, such as RoPE's, as `from_pretrained` does."""
    stored = stored_buffers(model)
    names = [name for name, _ in model.named_buffers() if name not in stored]
    for path, module in model.named_modules():
        if path and not any(name.startswith(f"{path}.") for name in names):
            module._is_hf_initialized = True  # so that transformers passes over it
    with torch.device("cpu"), quietly():
        for name in names:
            owner, _, attribute = name.rpartition(".")
            empty = model.get_buffer(name)
            setattr(
                model.get_submodule(owner), attribute, torch.zeros(empty.shape, dtype=empty.dtype)
            )
        model.initialize_weights()  # the parameters are still on the meta device
    return {name: model.get_buffer(name) for name in names}
