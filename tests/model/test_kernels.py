"""Each fast path against the plain one, gradients included."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_mask
from torch.utils.flop_counter import FlopCounterMode

from finetune.backends.cpu import CpuRuntime
from finetune.engine.self_checks import choose_attention, kernel_error
from model.batch import forest
from model.device import Device
from model.kernels import log_probs
from model.kernels.attention import DenseAttention, TiledAttention
from model.kernels.cuda_attention import BLOCK, FlexAttention
from model.kernels.log_probs import Head, VocabularyShare
from model.kernels.segments import SegmentAttention
from model.layers.adapter import Adapter
from model.layers.embedding import Embedding
from model.layers.quantize import Weight, dense, quantize
from model.lora import LoraArgs
from model.native.backbone import NativeBackbone
from model.rows import Rows
from model.sample import Sample
from tests.support.engines import (
    ARGS,
    VARIANTS,
    engine_for,
    loss_and_gradients,
    random_samples,
    summed_loss,
)
from tests.support.launch import Operators, assert_same_tensors
from tests.support.records import ids_and_masks

CPU = Device(torch.device("cpu"), CpuRuntime.backend.kernels)
SMALL_CHUNKS = replace(CPU.traits, chunk_logits=1)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.quick_every(3)
def test_sharing_prefixes_changes_no_gradient(either_cpu_kernels, variant, seed):
    samples = random_samples(seed)
    plain = loss_and_gradients(engine_for(VARIANTS[variant], static_shapes=True), forest(samples))
    shared = forest(samples, share=True)
    assert len(shared) == len(
        {tuple(ids[:stop]) for ids, _ in ids_and_masks(samples) for stop in range(1, len(ids))}
    )
    assert_same_tensors(
        loss_and_gradients(engine_for(VARIANTS[variant], recomputed_blocks=seed % 3), shared), plain
    )


@pytest.mark.parametrize("share", [False, True])
def test_changing_one_sample_leaves_its_neighbours_alone(share):
    engine, samples = engine_for(VARIANTS["window"]), random_samples(1)
    together = summed_loss(engine, forest(samples, share))
    changed = [*samples[:3], Sample((samples[3].ids + 1) % 50, samples[3].loss_mask), *samples[4:]]
    alone = summed_loss(engine, forest(changed[3:4])) - summed_loss(engine, forest(samples[3:4]))
    assert alone.abs() > 0.01
    torch.testing.assert_close(
        summed_loss(engine, forest(changed, share)) - together, alone, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("mask", [SegmentAttention, TiledAttention])
@pytest.mark.parametrize("variant", ["dense", "window", "softcap"])
@pytest.mark.parametrize("behind_a_trunk", [False, True])
def test_kernels_match_the_dense_one(either_cpu_kernels, mask, variant, behind_a_trunk):
    backbone = NativeBackbone(VARIANTS[variant])
    assert kernel_error(mask, backbone, CPU, torch.float32, behind_a_trunk) < 1e-5


@pytest.mark.parametrize("window", [None, 40, 300, 829, 830])
@pytest.mark.parametrize("threads", [2, 3])  # which do and don't divide the key heads
def test_both_cpu_routes_match_the_dense_kernel(either_cpu_kernels, monkeypatch, window, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    samples = [
        np.r_[0:130, 1000 * length : 1001 * length] for length in (2, 200, 701)
    ]  # short and long branches
    batch = forest([Sample(ids, ids >= 0) for ids in samples], share=True)
    *inputs, grad = (
        torch.randn(len(batch), heads, 16, requires_grad=True) for heads in (4, 2, 2, 4)
    )
    outs = [
        mask(batch, CPU).attend(0, window)(*inputs, 0.3, None)
        for mask in (SegmentAttention, DenseAttention)
    ]
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, inputs, grad)] for out in outs), atol=2e-5, rtol=1e-5
    )


@pytest.mark.parametrize("window", [None, 40, 300])
@pytest.mark.parametrize("seed", range(4))
def test_the_block_mask_covers_exactly_what_is_visible(window, seed):
    batch = forest(random_samples(seed, 10, 700), share=True)
    batch = batch.padded(-(-len(batch) // BLOCK) * BLOCK)
    size = len(batch)
    mask = FlexAttention(batch, CPU).attend(0, window).block_mask(size, size)
    visible = DenseAttention(batch, CPU).attend(0, window).args[0]

    def listed(counts, indices):
        blocks = torch.zeros(size // BLOCK, size // BLOCK, dtype=torch.bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, indices[0, 0, row, :count]] = True
        return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    partial = (
        listed(mask.kv_num_blocks, mask.kv_indices)
        & create_mask(mask.mask_mod, 1, 1, size, size, "cpu")[0, 0]
    )
    assert torch.equal(partial | listed(mask.full_kv_num_blocks, mask.full_kv_indices), visible)


@pytest.mark.parametrize(
    "mask, trains", [(FlexAttention, False), (DenseAttention, True)]
)  # FlexAttention has no CPU backward
@pytest.mark.quick_every(4)
def test_blocks_compile_whole_and_once_for_every_length(monkeypatch, mask, trains):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=counter, fullgraph=True)
    )
    args = replace(ARGS, n_layers=4)
    engine, plain, lengths = (
        engine_for(args, attention=mask, compile=True, recomputed_blocks=4),
        engine_for(args),
        set(),
    )
    for seed in range(12):
        batch = forest(random_samples(seed, 6, 70 + 20 * seed), share=True)
        lengths.add(len(batch))
        if trains:
            assert_same_tensors(loss_and_gradients(engine, batch), loss_and_gradients(plain, batch))
        else:
            torch.testing.assert_close(summed_loss(engine, batch), summed_loss(plain, batch))
    assert len({engine.padded_length(length) for length in lengths}) > 1
    # In training the first block compiles apart, since its input needs no gradient.
    assert counter.frame_count == 1 + trains


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_failing_fast_kernel_is_replaced_with_a_warning(capsys, fault):
    class Broken(TiledAttention):
        def plan(self, window, start):
            assert fault == "wrong"
            self.end = torch.full_like(self.end, len(self.end))  # samples see each other
            return super().plan(window, start)

    runtime, backbone = CpuRuntime(), NativeBackbone(ARGS)
    runtime.backend = replace(runtime.backend, compiles=True)
    assert choose_attention(runtime, backbone, torch.float32, 512) is SegmentAttention
    runtime.backend = replace(runtime.backend, attention=Broken)
    assert choose_attention(runtime, backbone, torch.float32, 512) is TiledAttention
    assert capsys.readouterr().err.count("failed its check") == 1


def head_loss(hidden, head, tokens, weights, softcap, share):
    return -log_probs.weighted_sum(
        hidden, Head(head, share, softcap), tokens, weights, SMALL_CHUNKS
    )


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("trains", [False, True])
def test_log_probs_take_any_gradient_for_each_target(softcap, trains):
    hidden, head = (
        torch.randn(150, 16, requires_grad=True),
        torch.randn(41, 16, requires_grad=trains),
    )
    tokens, grad = torch.randint(41, (150,)), torch.randn(150)
    logits = softcap * torch.tanh(hidden @ head.T / softcap) if softcap else hidden @ head.T
    ours = log_probs.of_targets(
        hidden, Head(head, VocabularyShare(41), softcap), tokens, SMALL_CHUNKS
    )
    plain = -F.cross_entropy(logits, tokens, reduction="none")
    leaves = (hidden, head) if trains else (hidden,)
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out, leaves, grad)) for out in (ours, plain)),
        atol=2e-5,
        rtol=1e-5,
    )


@pytest.mark.parametrize("trains, products", [(False, 2), (True, 3)])
def test_the_supervised_loss_forms_no_matmul_twice(countable_products, trains, products):
    hidden, head = (
        torch.randn(150, 16, requires_grad=True),
        torch.randn(41, 16, requires_grad=trains),
    )
    with FlopCounterMode(display=False) as counter:
        head_loss(
            hidden, head, torch.randint(41, (150,)), torch.ones(150), None, VocabularyShare(41)
        ).backward()
    assert counter.get_total_flops() == products * 2 * 150 * 41 * 16


@pytest.mark.parametrize("seed", range(5))
def test_every_target_knows_its_sample_also_at_a_fork_and_when_padded(seed):
    samples = random_samples(seed)
    batch = forest(samples, share=True).with_padded_targets(targets=999, samples=20)
    for number, (ids, is_target) in enumerate(ids_and_masks(samples)):
        own = (batch.target_sample == number) & (batch.target_weight == 1)
        assert batch.target_token[own].tolist() == ids[1:][is_target[1:]].tolist()
        assert batch.tokens[batch.target_index[own]].tolist() == ids[:-1][is_target[1:]].tolist()
    assert batch.sample_weight.tolist() == [1] * len(samples) + [0] * (20 - len(samples))


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_chunked_loss_matches_cross_entropy(softcap):
    hidden, head = torch.randn(150, 16, requires_grad=True), torch.randn(41, 16, requires_grad=True)
    tokens, weights = torch.randint(41, (150,)), torch.rand(150)
    logits = softcap * torch.tanh(hidden @ head.T / softcap) if softcap else hidden @ head.T
    losses = (
        head_loss(hidden, head, tokens, weights, softcap, VocabularyShare(41)),
        F.cross_entropy(logits, tokens, reduction="none") @ weights,
    )
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(loss * 0.3, (hidden, head))) for loss in losses)
    )


@pytest.mark.parametrize("spread", [1, 30])  # at 30, a logit's exponential overflows
def test_the_frozen_heads_running_softmax_matches_cross_entropy(spread):
    hidden, head = (torch.randn(50, 16) * spread).requires_grad_(), torch.randn(300, 16).bfloat16()
    tokens, weights = torch.randint(300, (50,)), torch.rand(50)
    losses = (
        head_loss(hidden, head, tokens, weights, None, VocabularyShare(300)),
        (
            F.cross_entropy(hidden.double() @ head.double().T, tokens, reduction="none")
            @ weights.double()
        ).float(),
    )
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(loss * 0.3, hidden)) for loss in losses)
    )
    with torch.no_grad():
        assert head_loss(hidden, head, tokens, weights, None, VocabularyShare(300)) == losses[0]


@pytest.mark.parametrize(
    "rows", [0, 5, 100]
)  # an idle expert has none; many take the update in the weight's copy
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("onednn", [False, True])
def test_an_adapter_matches_autograd_and_leaves_its_weight_alone(monkeypatch, onednn, rows, stored):
    monkeypatch.setattr(
        "model.kernels.matmul.USE_ONEDNN", onednn and torch.backends.mkldnn.is_available()
    )
    torch.manual_seed(0)
    adapter, weight = Adapter(20, 24, LoraArgs(16, 1.5)), torch.randn(24, 20).to(stored)
    leaves = x, a, b = [
        torch.nn.init.normal_(t)
        for t in (torch.empty(rows, 20).requires_grad_(), adapter.A, adapter.B)
    ]
    before, grad = weight.clone(), torch.randn(rows, 24) / rows
    update = adapter.update(Weight(weight), x.dtype)
    outs = update.linear(x, Weight(weight)), x @ before.float().T + 1.5 * x @ a.T @ b.T
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, leaves, grad)] for out in outs), atol=2e-5, rtol=1e-5
    )
    assert torch.equal(weight, before)


@pytest.mark.parametrize("variant", ["dense", "window", "softcap"])
def test_no_tensor_is_square_in_tokens_or_holds_all_logits(variant):
    backend = replace(CpuRuntime.backend, kernels=replace(CPU.traits, chunk_logits=2**18))
    tokens = np.arange(6001) % 50
    with Operators() as operators:
        loss_and_gradients(
            engine_for(replace(VARIANTS[variant], vocab_size=6000), backend),
            forest([Sample(tokens, tokens >= 0)]),
        )
    assert max(np.prod(shape) for _, *shapes in operators.seen for shape in shapes) <= 6000**2 / 5


def test_a_frozen_weight_is_kept_only_as_stored():
    engine, kept = engine_for(ARGS), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        loss_and_gradients(engine, forest(random_samples(0)))
    frozen = {
        tuple(p.shape) for p in engine.parameters.values() if p.ndim == 2 and not p.requires_grad
    }
    assert {t.dtype for t in kept if tuple(t.shape) in frozen} == {torch.bfloat16}
    assert all(p.grad is None for p in engine.parameters.values() if not p.requires_grad)


def test_nf4_matches_torchao_and_is_small():
    from torchao.quantization import to_nf4

    weight = torch.randn(48, 128).bfloat16()
    held = quantize("nf4", weight)
    ours, theirs = (
        dense(held, torch.float32),
        to_nf4(weight.float(), 64, 1).get_original_weight(),
    )
    torch.testing.assert_close(
        ours, theirs, atol=0, rtol=1 / 128
    )  # torchao rounds its scales to eight bits
    assert (ours - weight).norm() < 0.1 * weight.norm()
    assert held.values.nbytes + held.scales.nbytes < 0.3 * weight.nbytes
    assert not dense(quantize("nf4", torch.zeros(2, 64)), torch.float32).any()
    assert (
        dense(quantize("int8", weight), torch.float32) - weight
    ).abs().max() <= weight.abs().max() / 200


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("kernel", [SegmentAttention, TiledAttention, DenseAttention])
def test_sinks_take_their_share_of_the_softmax(kernel, window):
    batch = forest(random_samples(3, 6, 300), share=True)
    *qkv, grad = (torch.randn(len(batch), heads, 16, requires_grad=True) for heads in (4, 2, 2, 4))
    sinks = torch.randn(4, requires_grad=True)
    got = kernel(batch, CPU).attend(0, window)(*qkv, 0.3, None, sinks)

    q, k, v = (x.repeat_interleave(4 // x.shape[1], 1).transpose(0, 1) for x in qkv)
    weights = (0.3 * q @ k.mT).exp() * DenseAttention(batch, CPU).attend(0, window).args[0]
    want = (weights @ v / (weights.sum(-1) + sinks.exp()[:, None])[..., None]).transpose(0, 1)
    results = ([out, *torch.autograd.grad(out, [*qkv, sinks], grad)] for out in (got, want))
    torch.testing.assert_close(*results, atol=5e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_has_sinks(monkeypatch):
    batch = forest(random_samples(3, 3, 60), share=True).padded(2 * BLOCK)
    qkv = [torch.randn(len(batch), heads, 16) for heads in (4, 2, 2)]
    sinks = torch.randn(4)
    with torch.compiler.set_stance("default"):
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)  # the uncompiled kernel
        got = FlexAttention(batch, CPU).attend(0, 40)(*qkv, 0.3, None, sinks)
    monkeypatch.undo()
    want = DenseAttention(batch, CPU).attend(0, 40)(*qkv, 0.3, None, sinks)
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "rows", [range(0, 9), range(100, 250), range(290, 300), [0, 6, 7, 9, 299]], ids=str
)
@pytest.mark.parametrize("streams", [True, False])
def test_trained_rows_of_a_tied_embedding_get_plain_autograds_gradient(rows, streams):
    table = Embedding(300, 32).requires_grad_(False)
    table.weight.data = torch.randn(300, 32).bfloat16()
    table.train_rows(Rows.of(rows))
    trained = torch.nn.init.normal_(table.rows.weight)
    inputs, targets = torch.randint(300, (2, 200))
    weights = torch.rand(200)
    traits = replace(CpuRuntime().device.traits, streams_head=streams, chunk_logits=200 * 64)
    ours = log_probs.weighted_sum(table(inputs) / 8, table.as_head(), targets, weights, traits)
    whole = table.weight.float().index_copy(0, torch.tensor(rows), trained)
    plain = ((whole[inputs] / 8) @ whole.T).log_softmax(-1)[torch.arange(200), targets] @ weights
    torch.testing.assert_close(ours, plain)
    got, want = (torch.autograd.grad(own, trained)[0] for own in (ours, plain))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
