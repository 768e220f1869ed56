"""Compares compiled code with plain PyTorch at start-up, so that a run can drop it if it errs."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.engine.compiling import compiling
from finetune.errors import brief, log
from finetune.parallel.parallelize import configure_compiler, parallelize
from finetune.parallel.settings import Settings
from finetune.parallel.stage import Inputs, Stage
from model.backbone import AttentionShape, Backbone, BuildOptions, Network
from model.batch import Batch, forest
from model.blueprint import Blueprint, FusedParameters
from model.device import Device
from model.images import ImageInputs, ImageRules
from model.kernels import fused_softmax, log_probs
from model.kernels.attention import DenseAttention, ForestAttention, TiledAttention
from model.kernels.divergence import Prediction, weighted_divergence
from model.kernels.trunk import TrunkAttention
from model.layers.experts import routed_experts
from model.layers.norm import Norm
from model.layers.quantize import quantize
from model.parameters import Role
from model.ranks import ALONE
from model.rows import Rows
from model.sample import Sample

TOLERANCE = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
_ROUNDING_FACTOR = 3  # how much further from float32 compiled blocks may be than eager ones
_MOST_ROUNDING = 0.35  # between compiled and eager blocks, which only FP8 matmuls come near
_HEAD_TOKENS = 5120  # in the softmax check
_TOKENS = 384  # in the attention check
_MOST_CHECKED_TOKENS = 2048  # in the blocks' check
_TRUNK = 135  # tokens, in the attention check
_WINDOW = 100  # shorter than its samples


def choose_attention(
    runtime: Runtime,
    backbone: Backbone,
    dtype: torch.dtype,
    longest_microbatch: int,
    keeps_trunks: bool = False,
    worth_compiling: bool = True,
    images: ImageRules | None = None,
) -> type[ForestAttention]:
    """Returns the device's kernel if it suits the run and is right, else another. A collective.

    Unless it is `worth_compiling`, a compiled kernel is kept for what no other can take.
    """
    if not backbone.uses_our_attention:
        return DenseAttention  # it needs no padding, and is never asked for a mask
    kernel = runtime.backend.attention
    uncompiled = None if worth_compiling else kernel.uncompiled
    if uncompiled and _suits(uncompiled, backbone, longest_microbatch):
        kernel = uncompiled
    if not _suits(kernel, backbone, longest_microbatch):
        return TiledAttention
    return _right_attention(runtime, kernel, backbone, dtype, keeps_trunks, images)


def checked_for_images(
    runtime: Runtime, blueprint: Blueprint, settings: Settings, images: ImageRules
) -> Settings:
    """Returns the settings with a kernel that is also right for these images. A collective.

    It serves an engine that was started before its first image was known.
    """
    kernel = settings.attention
    backbone = blueprint.backbone
    if images.has_two_way and backbone.uses_our_attention and kernel is not TiledAttention:
        kernel = _right_attention(
            runtime, kernel, backbone, blueprint.dtype, settings.keeps_trunks, images
        )
    return replace(settings, attention=kernel, images=images)


def _right_attention(
    runtime: Runtime,
    kernel: type[ForestAttention],
    backbone: Backbone,
    dtype: torch.dtype,
    keeps_trunks: bool,
    images: ImageRules | None,
) -> type[ForestAttention]:
    """Returns the kernel if it passes its check on every rank, or else the tiled one."""
    if not runtime.backend.compiles:
        return kernel
    configure_compiler()
    with compiling(runtime, "and checking attention") if kernel.uncompiled else nullcontext():
        problem = _problem(
            runtime,
            TOLERANCE[dtype],
            lambda: kernel_error(kernel, backbone, runtime.device, dtype, keeps_trunks, images),
        )
    if problem is None:
        return kernel
    log.warning(f"The fast attention kernel failed its check ({problem}). Using a slower one.")
    return TiledAttention


def _suits(kernel: type[ForestAttention], backbone: Backbone, longest_microbatch: int) -> bool:
    for layer in range(backbone.n_layers):
        shape = backbone.attention_shape(layer)
        if shape and (shape.softcap or shape.has_sinks) and not kernel.changes_scores:
            return False
    return longest_microbatch <= kernel.longest


def compiles_correctly(runtime: Runtime, blueprint: Blueprint, settings: Settings) -> bool:
    """Returns whether compiled blocks agree with eager ones on every rank. A collective."""
    with compiling(runtime, "and checking each kind of block"):
        problem = _problem(
            runtime,
            TOLERANCE[blueprint.dtype],
            lambda: compiled_error(runtime, blueprint, settings),
        )
    if problem is None:
        return True
    log.warning(f"Compiled blocks failed their check ({problem}). Training without compiling.")
    return False


def choose_softmax(runtime: Runtime, backbone: Backbone, dtype: torch.dtype) -> None:
    """Lets the head use the fused softmax, if this is a GPU where it is right. A collective."""
    device = runtime.device
    fused_softmax.devices.discard(device.torch_device)
    is_gpu = runtime.backend.compiles and not device.upload(torch.zeros(1)).is_cpu
    is_emulated = dtype == torch.bfloat16 and runtime.backend.lacks_bfloat16
    if not is_gpu or is_emulated or runtime.max_over_ranks(find_spec("triton") is None):
        return
    problem = _problem(
        runtime, TOLERANCE[dtype], lambda: softmax_error(device, dtype, backbone.logit_softcap)
    )
    if problem is None:
        fused_softmax.devices.add(device.torch_device)
    else:
        log.warning(f"The fused softmax failed its check ({problem}). Using a slower one.")


def _problem(runtime: Runtime, tolerance: float, measure: Callable[[], float]) -> str | None:
    """Returns why the check failed, if it did on any rank, since all must run the same kernels."""
    problem = None
    try:
        with torch.enable_grad():
            error = measure()
        if math.isnan(error) or error >= tolerance:
            problem = f"the relative error is {error:.2g}"
    except Exception as failure:
        problem = brief(f"{type(failure).__name__}: {failure}")
    runtime.free_cache()
    if runtime.max_over_ranks(problem is not None):
        return problem or "on another rank"
    return None


# Attention


def kernel_error(
    kernel: type[ForestAttention],
    backbone: Backbone,
    device: Device,
    dtype: torch.dtype,
    behind_a_trunk: bool = False,
    images: ImageRules | None = None,
) -> float:
    """Returns the largest relative error in outputs and gradients, against dense fp32 attention."""
    shapes = set()
    for layer in range(backbone.n_layers):
        if shape := backbone.attention_shape(layer):
            shapes.add(replace(shape, window=_WINDOW if shape.window else None))
    errors = [torch.zeros(())]
    depth = _TRUNK if behind_a_trunk else 0
    for shape in shapes:
        two_way = images is not None and images.is_two_way(shape.window)
        case = shape, two_way, depth, device, dtype
        got = _attend_on_a_tree(kernel, *case, dtype)
        want = _attend_on_a_tree(DenseAttention, *case, torch.float32)
        for ours, plain in zip(got, want, strict=True):
            errors.append(((ours - plain).abs().max() / plain.abs().max()).cpu())
    return torch.stack(errors).max().item()


def _attend_on_a_tree(
    kernel: type[ForestAttention],
    shape: AttentionShape,
    two_way: bool,
    depth: int,
    device: Device,
    rounded_to: torch.dtype,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Returns the output and gradients for two samples that share a prefix and one that doesn't."""
    samples = [np.r_[0:140, 1000:1060], np.r_[0:140, 2000:2060], np.r_[500:590]]
    # These are images: one is longer than the window, one follows the fork, and with or without the
    # trunk, one crosses a block of FlexAttention's mask.
    samples[0][20:132] = samples[1][20:132] = -1
    samples[0][140:170] = -2
    samples[2][2:60] = -3
    batch = forest([Sample(ids, ids >= 0) for ids in samples], share=True)
    batch = batch.without_trunk(depth).padded(_TOKENS)
    generator = torch.Generator().manual_seed(0)

    def random(heads: int, tokens: int = _TOKENS) -> Tensor:
        values = torch.randn(tokens, heads, shape.head_dim, generator=generator)
        return values.to(device.torch_device, rounded_to).to(dtype)

    q = random(shape.n_heads).requires_grad_()
    k = random(shape.n_kv_heads, depth + _TOKENS).requires_grad_()
    v = random(shape.n_kv_heads, depth + _TOKENS).requires_grad_()
    attention = kernel(batch, device)
    padding = (0, 0, 0, 0, attention.first_query - depth, 0)
    attend = attention.attend(0, shape.window, two_way)
    sinks = random(shape.n_heads)[0, :, 0] + 3 if shape.has_sinks else None
    k_padded, v_padded = F.pad(k, padding), F.pad(v, padding)
    out = attend(q, k_padded, v_padded, shape.head_dim**-0.5, shape.softcap, sinks)
    return [out, *torch.autograd.grad(out, (q, k, v), random(shape.n_heads))]


# The head


def softmax_error(device: Device, dtype: torch.dtype, softcap: float | None) -> float:
    """Returns the largest relative error of the fused softmax's losses and gradients."""
    generator = torch.Generator().manual_seed(0)
    rows, width = 8, 16
    hidden, other, weight = (
        torch.randn(count, width, generator=generator).to(device.torch_device, dtype)
        for count in (rows, rows, _HEAD_TOKENS)
    )
    hidden.requires_grad_()
    head = log_probs.Head(weight, log_probs.VocabularyShare(_HEAD_TOKENS), softcap)
    tokens = device.upload(torch.randint(_HEAD_TOKENS, (rows,), generator=generator))
    ones = device.upload(torch.ones(rows))

    def results() -> list[Tensor]:
        sides = Prediction(hidden, head), Prediction(other, head)
        losses = [
            log_probs.weighted_sum(hidden, head, tokens, ones, device.traits),
            weighted_divergence(*sides, ones, 2.0, device.traits),
        ]
        return [*losses, *(torch.autograd.grad(loss, hidden)[0].float() for loss in losses)]

    fused_softmax.devices.discard(device.torch_device)
    want = results()
    fused_softmax.devices.add(device.torch_device)
    try:
        return _relative_errors(results(), want).max().item()
    finally:
        fused_softmax.devices.discard(device.torch_device)


def _relative_errors(got: list[Tensor], want: list[Tensor]) -> Tensor:
    pairs = zip(got, want, strict=True)
    return torch.stack([(a - b).norm() / b.norm().clamp_min(1e-20) for a, b in pairs])


# Blocks


def compiled_error(runtime: Runtime, blueprint: Blueprint, settings: Settings) -> float:
    """Returns the largest relative error in compiled blocks' results that rounding can't explain.

    Two 16-bit results may differ and both be right. Only if they do is there a third run, in
    float32, and each tensor may then be a few times as far from that as the eager one is.
    """
    lora = blueprint.lora
    if lora and lora.dropout:
        # Compiled code draws other masks. This takes dropout's route, and drops nothing.
        lora = replace(lora, dropout=1e-9)
    backbone = blueprint.backbone.miniature()
    miniature = replace(blueprint, backbone=backbone, lora=lora, trained_rows=Rows())
    # The graph serves every length, but its kernels are tuned for the first that it sees.
    length = settings.padded_length(min(settings.max_tokens, _MOST_CHECKED_TOKENS))
    dtype = blueprint.dtype
    # FlexAttention would compile once more for eager blocks.
    plain = replace(settings, compile=False, attention=TiledAttention)
    eager = _output_and_gradients(runtime, miniature, plain, length, dtype)
    compiled = _output_and_gradients(runtime, miniature, settings, length, dtype)
    error = _relative_errors(compiled, eager).max().item()
    if not TOLERANCE[dtype] <= error <= _MOST_ROUNDING or dtype == torch.float32:
        return error

    # Its frozen weights stay narrow, and it keeps one block's activations at a time.
    narrow = dict.fromkeys(backbone.parameters, dtype)
    widened = replace(miniature, dtype=torch.float32, stored_as=narrow)
    lean = replace(plain, recomputed_blocks=backbone.n_layers)
    exact = _output_and_gradients(runtime, widened, lean, length, dtype)
    errors = _relative_errors(compiled, exact)
    is_rounding = errors <= _ROUNDING_FACTOR * _relative_errors(eager, exact)
    return errors.masked_fill(is_rounding, 0).max().item()


def _output_and_gradients(
    runtime: Runtime, blueprint: Blueprint, settings: Settings, length: int, rounded_to: torch.dtype
) -> list[Tensor]:
    """Runs the same random network at every call, and frees it. The results are on the host."""
    device = runtime.device
    generator = torch.Generator(device.torch_device).manual_seed(0)

    options = BuildOptions(
        static_shapes=settings.static_shapes, fuses=not settings.static_shapes, traits=device.traits
    )
    network = blueprint.build(options)
    fusion = blueprint.fusion(options)
    if settings.layout.expert > 1:  # so that the same parts of a block are compiled as in the run
        for experts in routed_experts(network):
            experts.split_over(ALONE)
    stage = Stage(network, is_first=True, is_last=True)
    independent = blueprint.backbone.blocks_are_independent
    root = parallelize(stage, fusion.infos, settings, runtime, None, independent)
    try:
        network.to_empty(device=device.torch_device).fill_buffers()
        _fill_at_random(network, fusion, blueprint, generator, rounded_to)
        batches = _microbatches(settings, length, blueprint.backbone, device)
        results = [root(inputs, lambda outputs: outputs.hidden, None) for inputs in batches]
        for hidden in reversed(results):
            grad = torch.empty(hidden.shape, device=device.torch_device)
            hidden.backward(grad.normal_(0, length**-0.5, generator=generator).to(hidden.dtype))
        for weight in network.parameters():
            if weight.requires_grad:
                results.append(torch.zeros_like(weight) if weight.grad is None else weight.grad)
        return [result.detach().float().cpu() for result in results]
    finally:
        # The compiler's caches may keep the parameters alive, and they are not sharded.
        for parameter in network.parameters():
            parameter.grad = None
            parameter.untyped_storage().resize_(0)


def _microbatches(
    settings: Settings, length: int, backbone: Backbone, device: Device
) -> list[Inputs]:
    """Returns one sample's micro-batch, and with trunks a second that branches from its middle."""
    tokens = np.arange(2 * length) % backbone.vocab_size
    kept = length // 2
    microbatches = []
    trunk = None
    for depth in (0, kept) if settings.keeps_trunks else (0,):
        ids = tokens[: depth + length + 1]
        batch = forest([Sample(ids, ids >= 0)]).without_trunk(depth)
        masked = batch
        if settings.images:
            batch, masked = _with_an_image(batch, settings.images)
        kernel = settings.attention(masked, device)
        if settings.keeps_trunks:
            trunk = TrunkAttention(kernel, trunk, kept - depth)
        microbatches.append(Inputs(batch.to(device), trunk or kernel, device.traits, ALONE))
    return microbatches


def _with_an_image(batch: Batch, rules: ImageRules) -> tuple[Batch, Batch]:
    """Returns the batch for the network and for its attention, to which a stretch is an image."""
    places = torch.arange(len(batch))
    is_image = (places > 0) & (places < len(batch) // 3)
    offsets = None
    if rules.position_axes:
        offsets = torch.arange(rules.position_axes)[:, None] * places * is_image
    with_inputs = replace(batch, images=ImageInputs(rules, None, offsets))
    return with_inputs, replace(batch, tokens=batch.tokens.masked_fill(is_image, -1))


@torch.no_grad()
def _fill_at_random(
    network: Network,
    fusion: FusedParameters,
    blueprint: Blueprint,
    generator: torch.Generator,
    rounded_to: torch.dtype,
) -> None:
    """Fills every parameter at random. A zero `lora_B` would hide half of the gradients."""

    def fill(parameter: Tensor, centre: float, spread: float) -> None:
        """Draws in float32, so that the values don't depend on the parameter's dtype."""
        values = torch.empty(parameter.shape, device=parameter.device)
        parameter.copy_(values.normal_(centre, spread, generator=generator).to(rounded_to))

    held = network.state_dict(keep_vars=True)
    parameters = {}
    for name, place in fusion.places.items():
        parameters[name] = held[place.held] if place.rows is None else held[place.held][place.rows]
    # Gains are near one. Larger ones sharpen attention until rounding alone would fail the check.
    centres = {norm.weight: norm.neutral for norm in network.modules() if isinstance(norm, Norm)}
    for name, info in blueprint.parameters.items():
        parameter = parameters[name]
        if info.role is Role.BUFFER:
            parameter.fill_(1)
        elif info.role is Role.SCALES:
            assert blueprint.quantize
            shape = blueprint.backbone.parameters[info.source].shape
            weight = torch.empty(shape, device=parameter.device)
            weight.normal_(0, shape[1] ** -0.5, generator=generator)
            codes, scales, _ = quantize(blueprint.quantize, weight)
            parameters[info.source].copy_(codes)
            parameter.copy_(scales)
        elif not parameter.is_floating_point():
            continue  # codes are made with their scales
        elif info.role is Role.MAGNITUDE:
            fill(parameter, 1, 0.1)
        elif parameter.ndim <= 1:
            fill(parameter, centres.get(parameter, 0), 0.1)
        elif info.role is Role.LORA_B:
            assert blueprint.lora
            spread = 0.3 * blueprint.lora.rank**-0.5 / blueprint.lora.scaling
            fill(parameter, 0, spread)
        else:
            fill(parameter, 0, parameter.shape[-1] ** -0.5)
