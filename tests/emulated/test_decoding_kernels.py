"""Generation's Triton kernels: their results on real plans, and their binaries for each GPU."""

import json
import sys

import pytest
import torch

from model.kernels import decoding_gpu
from model.kernels.cache import Need, Node, TreeCache
from tests.emulated.gpus import GPUS, EmulatedRuntime
from tests.support.launch import execute

pytestmark = [pytest.mark.emulated, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {BF16: 0.02, FP16: 0.003, FP32: 1e-5}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def kernels_of(emulation, monkeypatch):
    """Its buffers start as rubbish, and its splits are short enough for a small tree to have."""
    stock = torch.Tensor.new_empty

    def new_rubbish(*args, **kwargs):
        tensor = stock(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 3)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_rubbish)
    monkeypatch.setattr(decoding_gpu, "SHORTEST_SPLIT", 32)
    monkeypatch.setattr(decoding_gpu, "WANTED_PROGRAMS", 16)

    def use(gpu):
        emulation.use(gpu)
        torch.manual_seed(0)
        return decoding_gpu.gpu_kernels(EmulatedRuntime(gpu).device.traits)

    return use


def steps_of_a_tree():
    """Returns a prefill through five levels, a step that mixes it with decoding, and decoding."""
    nodes = [Node(None, 0)]
    for start in (70, 72, 73):
        nodes.append(Node(nodes[-1], start))
    deep, beside, alone = Node(nodes[-1], 75), Node(nodes[0], 70), Node(None, 0)
    return [
        [(nodes[0], 70)],
        [(nodes[1], 2), (nodes[2], 1), (nodes[3], 2), (deep, 1), (beside, 16), (alone, 1)],
        [(deep, 1), (beside, 1), (alone, 1)],
    ]


def plain_attention(q, keys, values, window, scale, softcap, sinks):
    """Returns the attention of one token, whose own key is the last."""
    keys, values = (torch.stack(x[-(window or len(x)) :]).double() for x in (keys, values))
    keys, values = (x.repeat_interleave(len(q) // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("hw,khw->hk", q.double(), keys) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None]], 1)
    return torch.einsum("hk,khw->hw", scores.softmax(1)[:, : len(keys)], values)


@pytest.mark.parametrize(
    "gpu, dtype, key_heads, group, width, window, softcap, has_sinks",
    [
        ("H100", BF16, 2, 4, 128, None, None, False),
        ("A100", FP16, 1, 7, 80, 9, 2.0, True),
        slow("H100", BF16, 2, 1, 192, 40, None, False),
        slow("H100", BF16, 1, 8, 64, 1, None, True),
        slow("H100", FP16, 1, 71, 64, None, None, False),
        slow("RTX 4090", FP16, 2, 2, 256, 70, 2.0, False),
        slow("RTX 4090", BF16, 1, 2, 512, None, None, False),
        slow("T4", FP16, 1, 3, 96, None, None, True),
        slow("A100", FP32, 3, 2, 8, 66, 2.0, True),
    ],
)
def test_attention_matches_each_tokens_own(
    kernels_of, gpu, dtype, key_heads, group, width, window, softcap, has_sinks
):
    kernels = kernels_of(gpu)
    cache = TreeCache(EmulatedRuntime(gpu).device)
    cache.pages.size = 200  # a smaller cache would have no room for splits
    sinks = torch.randn(key_heads * group) + 1 if has_sinks else None
    settings = window, 2 * width**-0.5, softcap, sinks
    written = {}  # each node's keys and values
    for number, pieces in enumerate(steps_of_a_tree()):
        for more in (1, 100):  # so that no node's pages are all in a row
            cache.reserve(Need(node, node.length + min(more, n), 0) for node, n in pieces[::-1])
        owners = [node for node, count in pieces for _ in range(count)]
        tokens = len(owners) + 2 * number
        tables = cache.upload(cache.plan(pieces, tokens, is_fixed=number > 0).tables)
        q = torch.randn(key_heads * group, tokens, width).to(dtype).transpose(0, 1)
        new = torch.randn(2, tokens, key_heads, width).to(dtype)
        stored = [cache.pages.tensor(which, new[which]) for which in (0, 1)]
        for tensor, own in zip(stored, new, strict=True):
            tensor[tables["slots"]] = own
            tensor[0] = torch.nan  # what padding wrote
        reads = [tables[name] for name in ("tiles", "pages", "positions")]
        got = kernels.attend(q, *stored, *reads, *settings)

        assert got.dtype == dtype and not got[len(owners) :].any()
        for token, node in enumerate(owners):
            written.setdefault(node, []).append(new[:, token])
            seen = [pair for each in (*node.ancestors, node) for pair in written[each]]
            want = plain_attention(q[token], *zip(*seen, strict=True), *settings)
            assert (got[token] - want).abs().max() < TOLERANCE[dtype] * want.abs().max()


def test_every_tile_of_a_long_table_is_listed_and_long_ones_are_split(kernels_of):
    from model.kernels.decoding_triton import divide_work

    kernels_of("H100")
    keys = torch.tensor([5, 900, 64, 1, 1, 200, 65, 3, 3, 3, 0, 0])
    tiles = torch.zeros(len(keys), 6, dtype=torch.long)
    tiles[:, 1], tiles[:, 3] = keys > 0, keys
    work = torch.zeros(1 + len(keys) + 32, 3, dtype=torch.int32)
    counts = torch.ones(3, 5, dtype=torch.int32)
    divide_work[(1,)](tiles, work, counts, len(keys), 3, 2**30, 8, 32, 64, 4)
    splits = [1, 8, 1, 1, 1, 4, 2, 1, 1, 1]
    want = [[tile, split, count] for tile, count in enumerate(splits) for split in range(count)]
    assert work[1 : 1 + work[0, 0]].tolist() == want and not counts.any()


@pytest.mark.parametrize(
    "dtype, key_width, width, decays_by_lane, normalizes",
    [(BF16, 128, 40, False, True), (FP32, 24, 20, True, False)],
)
def test_the_delta_rule_advances_states_in_place(
    kernels_of, dtype, key_width, width, decays_by_lane, normalizes
):
    kernels = kernels_of("H100")
    sources, targets = torch.tensor([4, 2, 2]), torch.tensor([4, 5, 3])  # its own, and two forks
    states = torch.randn(7, 4, key_width, width)
    q, k = torch.randn(3, 2, 2, key_width).to(dtype).unbind(1)
    v, beta = torch.randn(3, 4, width).to(dtype), torch.rand(3, 4).to(dtype)
    g = -torch.rand(3, 4, key_width) if decays_by_lane else -torch.rand(3, 4)
    want_states, want = states.double(), torch.empty(v.shape, dtype=torch.double)
    for row in range(3):
        for head in range(4):
            query, key = q[row, head // 2].double(), k[row, head // 2].double()
            if normalizes:
                query, key = query / query.norm(), key / key.norm()
            state = states[sources[row], head].double() * g[row, head].exp().view(-1, 1)
            state += torch.outer(key, beta[row, head] * (v[row, head] - key @ state))
            want_states[targets[row], head] = state
            want[row, head] = query @ state / key_width**0.5
    got = kernels.delta_step(states, sources, targets, q, k, v, g, beta, normalizes)
    assert got.dtype == dtype and (got - want).abs().max() < TOLERANCE[dtype] * want.abs().max()
    torch.testing.assert_close(states, want_states.float(), atol=1e-5, rtol=1e-5)


def shapes_for(gpu):
    """The two kinds with the least shared memory take the most shapes."""
    if gpu == "T4":
        return ["float16:128:4", "float16:512:8", "float32:512:2"]
    if gpu == "RTX 3090":
        return [f"bfloat16:{shape}" for shape in ("64:8", "80:1", "128:4", "192:4", "512:8")]
    return ["bfloat16:256:4" if gpu == "H100" else "bfloat16:128:4"]


@pytest.mark.parametrize(
    "gpu, shapes", [("H100", ["bfloat16:128:4"]), *(slow(gpu, shapes_for(gpu)) for gpu in GPUS)]
)
def test_the_kernels_fit_each_gpu_and_compile_once_for_steps_of_any_size(gpu, shapes):
    command = [sys.executable, "-m", "tests.emulated.decoding_binaries", gpu, *shapes]
    found = json.loads(execute(command, env={"TRITON_INTERPRET": "0"}).stdout.splitlines()[-1])
    for shape in shapes:
        names = [kernel["name"] for kernel in found[shape]]
        assert names == ["divide_work", "attend_splits", "merge_splits", "delta_step"], shape
        for kernel in found[shape]:
            assert kernel["shared"] <= GPUS[gpu].shared_memory_per_block_optin, (shape, kernel)
        # Triton uses tensor cores from Ampere on. In float32 they would round to TF32.
        assert found[shape][1]["tensor_cores"] == (gpu != "T4" and "float32" not in shape), shape
