"""Advice on a plan: the settings with which a run that doesn't fit would."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from finetune.backends.runtime import GIB
from finetune.batching.prefix_tree import PeakTokens
from finetune.config.schema import Config, with_values
from finetune.engine.loading import suits_nf4
from finetune.planning.layouts import best_layout
from finetune.planning.plan import Plan
from finetune.planning.planner import (
    ADAPTER_SHARE,
    can_reshard_adapters,
    gains_from_resharded_adapters,
    make_plan,
    resolve_auto,
)
from finetune.planning.sizes import Sizes
from model.blueprint import Blueprint

_MAX_MICROBATCHES = 2**16
_SHORTEST_ADVISED = 512  # tokens
# Images are named as a cause from these shares on: of the tokens, and of the memory.
_MOSTLY_IMAGES = 0.5
_MUCH_FOR_IMAGES = 0.25
_LENGTH_STEP = 256  # tokens
_MOST_STEPS = 2**16  # of that length
_MOST_DOUBLINGS = 7  # of the number of devices


def advice(config: Config, plan: Plan, capacity: float) -> str:
    """Returns a sentence that names settings, a layout or more devices that should fit."""
    remedies = [
        _smaller_settings(config, plan, capacity),
        _another_layout(config, plan, capacity),
        _more_devices(config, plan, capacity),
    ]
    text = f"These should fit: {'; or '.join(filter(None, remedies))}."
    if not any(remedies):
        keys = "seq_len or objective.max_tokens" if config.objective.generates else "seq_len"
        text = f"Use a shorter {keys}, or larger devices."
    return f"{text} {about_images(plan)}" if _images_dominate(plan) else text


def _images_dominate(plan: Plan) -> bool:
    if plan.images is None:
        return False
    sizes = plan.image_bytes
    for_images = sizes.features + sizes.kept + max(sizes.staying, sizes.at_start, sizes.at_work)
    return plan.images.share >= _MOSTLY_IMAGES or for_images >= _MUCH_FOR_IMAGES * plan.total


def about_images(plan: Plan) -> str:
    """Returns sentences on how the plan's images could take less memory."""
    images = plan.images
    assert images
    names = [name for name in images.size_settings if not name.startswith("min_")]
    text = (
        f"An image takes up to {images.most_tokens:,} tokens. For fewer, set processor_kwargs"
        + (f", where this model has {', '.join(names)}." if names else ".")
    )
    if plan.blueprint.lora and plan.blueprint.lora.vision:
        text += " Without lora.vision, the tower keeps no activations."
    return text


def longest_sample(plan: Plan, capacity: float, offload: bool) -> int:
    """Returns the most tokens that fit in one sample, with every block recomputed. It may be 0."""
    backbone = plan.blueprint.backbone
    smallest = replace(
        plan.with_peak(PeakTokens(1)),
        recomputed_blocks=backbone.n_layers,
        keep_gathered=False,
        offload=offload,
    )

    def is_too_long(tokens: int) -> bool:
        longer = smallest.with_one_answer(tokens) if plan.sampler else smallest
        return not replace(longer, tokens=tokens).fits(capacity)

    lengths = range(_LENGTH_STEP, _MOST_STEPS * _LENGTH_STEP, _LENGTH_STEP)
    longest = _LENGTH_STEP * bisect_left(lengths, True, key=is_too_long)
    return min(longest, backbone.max_positions or longest)


def model_warnings(plan: Plan) -> list[str]:
    backbone = plan.blueprint.backbone
    warnings = backbone.remarks(plan.blueprint.lora)
    packages = backbone.scan_packages()
    missing = [package for module, package in packages.items() if not find_spec(module)]
    if missing and plan.backend.has_tuned_scans:
        warnings.append(
            "The recurrent layers will run in plain PyTorch, which is right but slow. "
            f"For tuned kernels, run: pip install {' '.join(missing)}"
        )
    return warnings


def _remedy(change: str, plan: Plan) -> str:
    return f"{change} ({plan.total / GIB:.1f} GiB)"


def _smaller_settings(config: Config, plan: Plan, capacity: float) -> str | None:
    settings: dict[str, object] = {}
    counted = plan
    for change, changed, blueprint, teacher in _memory_savings(config, plan, capacity):
        settings |= change
        if blueprint is not counted.blueprint or teacher is not counted.teacher:
            sizes = Sizes.of(blueprint, teacher)
            counted = replace(plan, blueprint=blueprint, teacher=teacher, sizes=sizes)
        other = make_plan(changed, blueprint, plan.layout, plan.backend, capacity, counted)
        if not other.fits(capacity):
            continue
        without_offloading = replace(other, offload=False)
        if "offload_activations" in settings and without_offloading.fits(capacity):
            del settings["offload_activations"]  # a later change has made it needless
            other = without_offloading
        return _remedy(", ".join(f"{key}: {value}" for key, value in settings.items()), other)
    return None


def _adapter_bytes(blueprint: Blueprint) -> int:
    counted = blueprint.outline.counted()
    return sum(count * info.nbytes for _, info, count in counted if info.trains and info.projection)


def _memory_savings(
    config: Config, plan: Plan, capacity: float
) -> Iterator[tuple[dict[str, object], Config, Blueprint, Blueprint | None]]:
    """Yields changes that save memory, harmless ones first. Each keeps those before it."""
    blueprint, teacher = plan.blueprint, plan.teacher
    if blueprint.lora:  # so that no remedy counts on a change that it doesn't name
        config = with_values(config, {"parallel.reshard_adapters": plan.reshards_adapters})
    if plan.recomputed_blocks < blueprint.backbone.n_layers:
        config = replace(config, checkpoint=True)
        yield {"checkpoint": "true"}, config, blueprint, teacher
    if config.parallel.reshard is False:
        config = replace(config, parallel=replace(config.parallel, reshard=True))
        yield {"parallel.reshard": "true"}, config, blueprint, teacher
    if not plan.reshards_adapters and gains_from_resharded_adapters(plan, capacity):
        config = with_values(config, {"parallel.reshard_adapters": True})
        yield {"parallel.reshard_adapters": "true"}, config, blueprint, teacher
    if config.batch_size > 1 and config.records_per_step:
        config = replace(config, batch_size=1)
        yield {"batch_size": 1}, config, blueprint, teacher
    elif config.batch_size > 1:
        microbatches = min(config.num_microbatches * config.batch_size, _MAX_MICROBATCHES)
        config = replace(config, batch_size=1, num_microbatches=microbatches)
        yield {"batch_size": 1, "num_microbatches": microbatches}, config, blueprint, teacher
    if plan.backend.offloads and not plan.offload:
        config = replace(config, offload_activations=True)
        yield {"offload_activations": "true"}, config, blueprint, teacher
    if not blueprint.lora:
        optim = replace(config.optim, embedding_lr=None, embedding_weight_decay=None)
        config = replace(config, lora=replace(config.lora, enable=True), optim=optim)
        blueprint = replace(blueprint, lora=config.lora.args)
        yield {"lora.enable": "true"}, config, blueprint, teacher
    # Many experts make the adapters large, even in shards.
    ranks = plan.layout.shard if can_reshard_adapters(replace(plan, blueprint=blueprint)) else 1
    while config.lora.rank > 1 and _adapter_bytes(blueprint) > ADAPTER_SHARE * capacity * ranks:
        lora = replace(config.lora, rank=config.lora.rank // 2)
        config = replace(config, lora=lora)
        blueprint = replace(blueprint, lora=lora.args)
        yield {"lora.rank": lora.rank}, config, blueprint, teacher
    takes_nf4 = plan.backend.quantizes and suits_nf4(blueprint.backbone, plan.layout)
    if config.quantize != "nf4" and takes_nf4:
        config = replace(config, quantize="nf4")
        blueprint = replace(blueprint, quantize="nf4")
        yield {"quantize": "nf4"}, config, blueprint, teacher
    if teacher and teacher.quantize != "nf4" and takes_nf4:
        teacher = replace(teacher, quantize="nf4")
        yield {"objective.quantize_teacher": "nf4"}, config, blueprint, teacher
    while True:
        lengths = {"seq_len": config.seq_len}
        if config.objective.generates:
            lengths["objective.max_tokens"] = config.objective.max_tokens
        key = max(lengths, key=lengths.__getitem__)
        if lengths[key] // 2 < _SHORTEST_ADVISED:
            return
        if key == "seq_len" and plan.images and lengths[key] // 2 <= plan.images.most_tokens:
            return  # an image is never cut
        change: dict[str, object] = {key: lengths[key] // 2}
        config = with_values(config, change)
        yield change, config, blueprint, teacher


def _another_layout(config: Config, plan: Plan, capacity: float) -> str | None:
    best = best_layout(config, plan, capacity)
    if best is None or best.layout == plan.layout:
        return None
    return _remedy(str(best.layout), best)


def _more_devices(config: Config, plan: Plan, capacity: float) -> str | None:
    if plan.fits(capacity):
        return None
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        world = plan.layout.world * 2**doublings
        larger = replace(plan, layout=replace(plan.layout, world=world))
        resharded = resolve_auto(config, larger, capacity).reshards_adapters
        larger = replace(larger, reshards_adapters=resharded)
        if larger.fits(capacity):
            return _remedy(f"{world} devices", larger)
    return None
