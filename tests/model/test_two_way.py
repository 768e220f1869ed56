"""The two-way attention inside an image in every kernel, and the start-up checks of it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask

from finetune.backends import cpu
from finetune.backends.cpu import CpuRuntime
from finetune.engine.self_checks import choose_attention, kernel_error
from model.batch import forest
from model.device import Device
from model.images import ImageRules
from model.kernels.attention import DenseAttention, TiledAttention
from model.kernels.cache import Need, Node, TreeCache
from model.kernels.cached_step import CachedStep
from model.kernels.cpu import operators
from model.kernels.cuda_attention import BLOCK, EfficientAttention, FlexAttention
from model.kernels.segments import SegmentAttention
from model.kernels.trunk import TrunkAttention
from model.native.backbone import NativeBackbone
from model.sample import Sample
from tests.support.engines import ARGS, VARIANTS
from tests.support.two_way import SCALE, TREES, worst_error

CPU = Device(torch.device("cpu"), CpuRuntime.backend.kernels)
WINDOWS = (None, 33)
WITH_A_STEM = [tree for tree in TREES.values() if tree.stem]
TOLERANCE = 1e-5


def with_padding(batch, multiple):
    return batch.padded(len(batch) + 1 + -(len(batch) + 1) % multiple)


def assert_is_exact(kernel):
    for name, tree in TREES.items():
        for batch in (tree.batch(), with_padding(tree.batch(), kernel.multiple)):
            attention = kernel(batch, CPU)
            for window in WINDOWS:
                attention.attend(0, window)  # Gemma 4 has both masks in one micro-batch
                attend = attention.attend(0, window, two_way=True)
                error = worst_error(tree, window, lambda *x: attend(*x, SCALE, None), len(batch))  # noqa: B023
                assert error < TOLERANCE, (name, window)


def error_behind_a_trunk(kernel, tree, window):
    depth = len(tree.stem)
    stem = np.array([*tree.stem, 0])
    first = with_padding(forest([Sample(stem, stem >= 0)]), kernel.multiple)
    second = with_padding(tree.batch().without_trunk(depth), kernel.multiple)
    trunk = TrunkAttention(kernel(first, CPU), None, kept_tokens=depth)
    branches = TrunkAttention(kernel(second, CPU), trunk, kept_tokens=0)

    def attend(*inputs):
        """Autograd runs the later call's backward pass first, as the engine does."""
        above = [F.pad(x[:depth], (0, 0, 0, 0, 0, len(first) - depth)) for x in inputs]
        out = trunk.attend(0, window, two_way=True)(*above, SCALE, None)[:depth]
        below = [x[depth:] for x in inputs]
        return torch.cat([out, branches.attend(0, window, two_way=True)(*below, SCALE, None)])

    return worst_error(tree, window, attend, depth + len(second))


def assert_is_exact_behind_a_trunk(kernel):
    for tree in WITH_A_STEM:
        for window in WINDOWS:
            assert error_behind_a_trunk(kernel, tree, window) < TOLERANCE


@pytest.mark.parametrize("kernel", [DenseAttention, TiledAttention, EfficientAttention])
def test_a_kernel_is_exact(kernel):
    assert_is_exact(kernel)
    assert_is_exact_behind_a_trunk(kernel)


def test_the_cpus_kernel_is_exact(either_cpu_kernels, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_is_exact(SegmentAttention)
    assert_is_exact_behind_a_trunk(SegmentAttention)


def listed(counts, indices):
    blocks = torch.zeros(indices.shape[2:], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        blocks[row, indices[0, 0, row, :count]] = True
    return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


@pytest.mark.parametrize("behind_a_trunk", [False, True])
def test_flex_attentions_blocks_cover_exactly_what_is_visible(behind_a_trunk):
    """The forward pass reads the lists by query, and the backward pass those by key too."""
    for tree in TREES.values():
        depth = len(tree.stem) * behind_a_trunk
        batch = with_padding(tree.batch().without_trunk(depth), BLOCK)
        attention = FlexAttention(batch, CPU)
        shape = len(batch), len(attention.end)
        for window in (*WINDOWS, 280):
            mask = attention.attend(0, window, two_way=True).block_mask(*shape)
            rule = create_mask(mask.mask_mod, 1, 1, *shape, "cpu")[0, 0]
            by_query = listed(mask.kv_num_blocks, mask.kv_indices) & rule
            by_query |= listed(mask.full_kv_num_blocks, mask.full_kv_indices)
            by_key = listed(mask.q_num_blocks, mask.q_indices).T & rule
            by_key |= listed(mask.full_q_num_blocks, mask.full_q_indices).T
            before = attention.first_query - depth
            want = F.pad(tree.mask(window)[depth:], (before, shape[1] - before - len(tree)))
            assert torch.equal(by_query[: len(want)], want)
            assert torch.equal(by_key, by_query) and by_query.any(1).all()


def cached_attention(tree, window, inputs, steps, fused):
    """Each step has the numbers of its nodes, where 0 is the stem, and how many tokens of each."""
    cache = TreeCache(CPU)
    parts = [tree.stem, *tree.branches]
    stem = Node(None, 0)
    nodes = [stem, *(Node(stem if tree.stem else None, len(tree.stem)) for _ in tree.branches)]
    cache.reserve(Need(node, len(part), 0) for node, part in zip(nodes, parts, strict=True))
    firsts = np.cumsum([0, *map(len, parts)])
    tokens = np.array(sum(parts, []))
    out = torch.full_like(inputs[0], torch.nan)
    for step in steps:
        step = [(number, count) for number, count in step if count]
        rows = np.concatenate([firsts[n] + nodes[n].length + np.arange(count) for n, count in step])
        plan = cache.plan([(nodes[n], count) for n, count in step], len(rows) + 2, is_fixed=False)
        ids = np.r_[tokens[rows], 0, 0]
        attention = CachedStep(cache, plan, cache.upload(plan.tables), fused, tokens=ids)
        with attention.running():
            attend = attention.attend(0, window, two_way=True)
            out[rows] = attend(*(x[np.r_[rows, 0, 0]] for x in inputs), SCALE, None)[:-2]
    return out


def test_the_cached_step_is_exact(either_cpu_kernels):
    fused = CpuRuntime().decode_kernels(torch.float32)
    for tree in TREES.values():
        whole = list(enumerate(map(len, [tree.stem, *tree.branches])))
        # The stem, and then the branches, each of whose last token is decoded if it is text.
        last = [(number, int(branch[-1] >= 0)) for number, branch in enumerate(tree.branches, 1)]
        prefill = [(number, whole[number][1] - count) for number, count in last]
        in_turn = [step for step in (whole[:1], prefill, last) if any(count for _, count in step)]
        inputs = [torch.randn(len(tree), heads, 16) for heads in (4, 2, 2)]
        for window in WINDOWS:
            want = tree.attention(window, *inputs).float()
            for steps in ([whole], in_turn):
                got = cached_attention(tree, window, inputs, steps, fused)
                torch.testing.assert_close(got, want, atol=TOLERANCE, rtol=0)


# The start-up checks


class OneWay(TiledAttention):
    def plan(self, window, start):
        return super().plan(window, None)


@pytest.mark.parametrize("behind_a_trunk", [False, True])
def test_the_check_takes_the_two_way_mask_only_for_layers_that_have_it(behind_a_trunk):
    def is_right(kernel, args, **rules):
        images = ImageRules(0, **rules) if rules else None
        backbone = NativeBackbone(args)
        return kernel_error(kernel, backbone, CPU, torch.float32, behind_a_trunk, images) < 1e-5

    assert is_right(TiledAttention, VARIANTS["window"], two_way_in_full=True)
    assert is_right(OneWay, VARIANTS["window"])
    assert is_right(OneWay, ARGS, two_way_in_window=True)
    assert not is_right(OneWay, ARGS, two_way_in_full=True)
    assert not is_right(OneWay, VARIANTS["window"], two_way_in_window=True)


def test_a_kernel_that_is_wrong_only_for_images_still_serves_text(capsys):
    runtime = CpuRuntime()
    runtime.backend = replace(runtime.backend, compiles=True, attention=OneWay)
    arguments = runtime, NativeBackbone(ARGS), torch.float32, 512
    assert choose_attention(*arguments) is OneWay
    assert choose_attention(*arguments, images=ImageRules(0)) is OneWay
    two_way = ImageRules(0, two_way_in_full=True)
    assert choose_attention(*arguments, images=two_way) is TiledAttention
    assert capsys.readouterr().err.count("failed its check") == 1


@pytest.mark.parametrize("either_cpu_kernels", ["compiled"], indirect=True)
def test_cpu_kernels_that_miss_the_rest_of_an_image_are_dropped(
    either_cpu_kernels, monkeypatch, capsys
):
    right = operators.CpuAttention.apply

    def one_way(q, k, v, sinks, forest, settings):
        return right(q, k, v, sinks, [torch.arange(len(k)), *forest[1:]], settings)

    monkeypatch.setattr(operators, "loaded", None)
    monkeypatch.setattr(operators.CpuAttention, "apply", one_way)
    cpu.start_kernels.__wrapped__()
    assert operators.loaded is None and "differ from PyTorch's" in capsys.readouterr().err
