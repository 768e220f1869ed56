"""The experts' loads and the balancing loss, against stock transformers on the whole batch."""

import functools

import numpy as np
import pytest
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.batching.prefix_tree import SortedSamples, in_order, keeping_trunks, subtrees
from finetune.batching.scheduler import BatchSchedule, schedule_of
from finetune.engine.loading import build_engine, load_base
from finetune.objectives.sft import Supervised
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from finetune.weights.opening import open_base
from model.batch import forest
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention
from model.lora import LoraArgs
from model.loss import Counts
from model.sample import Sample
from tests.support import stock, tiny
from tests.support.against_peft import load_stock
from tests.support.balance import stock_loads, stock_step
from tests.support.launch import assert_same_tensors

STEM, *TAILS = np.random.default_rng(0).integers(3, 50, (6, 9))
# Trunks within trunks, a sample that ends inside one, a copy, and a sample apart.
SAMPLES = [
    Sample(ids, np.arange(len(ids)) % 3 > 0)
    for ids in (
        np.r_[STEM, TAILS[0], TAILS[1]],
        np.r_[STEM, TAILS[0], TAILS[2]],
        np.r_[STEM, TAILS[3], TAILS[2]],
        np.r_[STEM, TAILS[3], TAILS[1][:5]],
        np.r_[STEM, TAILS[3], TAILS[1][:5]],
        STEM[:6],
        TAILS[4],
    )
]
COEFFICIENT = 0.7  # so large that a wrong part of its gradient would show
LOSS_SCALE = 4.0


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def folder_of(zoo, kind):
    return zoo.hf(kind) if kind in tiny.FAMILIES else stock.saved(zoo, kind)


def engine_of(folder, lora=None, **settings):
    base = open_base(str(folder), "auto")
    settings = Settings(Layout(), DenseAttention, 256, **settings)
    stored_as = dict.fromkeys(base.backbone.parameters, torch.float32)
    blueprint = Blueprint(base.backbone, torch.float32, lora, stored_as=stored_as)
    engine = build_engine(blueprint, CpuRuntime(), settings)
    load_base(engine, base.tensors, seed=0)
    return engine


def behind_trunks(samples):
    microbatches = keeping_trunks(subtrees(SortedSamples.of(samples, share=True)), 12)
    schedule = schedule_of(list(in_order(microbatches)), samples, share=True)
    assert len(schedule.trunks) > 1
    return schedule


def in_one_tree(samples):
    return BatchSchedule([forest(samples, share=True)], samples=[list(range(len(samples)))])


def in_packs_and_an_empty_one(samples):
    return BatchSchedule([forest(samples[:3]), forest([]), forest(samples[3:], share=True)])


def train(engine, schedule):
    """Returns the gradients without their loss scale."""
    engine.clear_gradients()
    scale = torch.tensor(LOSS_SCALE / Counts.of(SAMPLES).targets)
    engine.train(schedule, Supervised(), scale, loss_scale=torch.tensor(LOSS_SCALE))
    gradients = {name: each.grad / LOSS_SCALE for name, each in engine.trainable.items()}
    return dict(engine.full_state_dict(gradients))


@pytest.fixture(scope="module")
def theirs(zoo, tmp_path_factory):
    """Gives a model's balancing loss, and its gradients under our names."""

    @functools.cache
    def of(kind):
        model = load_stock(folder_of(zoo, kind))
        loss, aux_loss = stock_step(model, SAMPLES)
        (loss + COEFFICIENT * aux_loss).backward()
        for parameter in model.parameters():  # so that they are renamed as weights are
            parameter.data = parameter.grad if parameter.grad is not None else 0 * parameter.data
        folder = tmp_path_factory.mktemp("gradients")
        model.save_pretrained(folder)
        return aux_loss.item(), open_base(str(folder), "auto").tensors

    return of


def assert_matches(engine, schedule, aux_loss, gradients):
    got = train(engine, schedule)
    assert engine.balance.aux_loss.item() == pytest.approx(aux_loss, rel=1e-5)
    assert_same_tensors(got, {name: gradients[name].load() for name in got}, 2e-5)


@pytest.mark.parametrize(
    "kind", ["mixtral", "qwen3_5_moe", "gpt_oss", slow("qwen3-moe-mixed"), slow("laguna")]
)
def test_the_loss_and_every_gradient_are_those_of_the_whole_batch(zoo, theirs, kind):
    engine = engine_of(folder_of(zoo, kind), aux_loss_coef=COEFFICIENT, recomputed_blocks=1)
    for split in (behind_trunks, in_one_tree, in_packs_and_an_empty_one):
        assert_matches(engine, split(SAMPLES), *theirs(kind))


def test_they_are_the_same_with_static_shapes(zoo, theirs):
    engine = engine_of(zoo.hf("mixtral"), aux_loss_coef=COEFFICIENT, static_shapes=True)
    assert_matches(engine, in_packs_and_an_empty_one(SAMPLES), *theirs("mixtral"))


def test_only_a_step_of_several_microbatches_runs_forward_twice(zoo):
    engine = engine_of(zoo.hf("mixtral"), aux_loss_coef=COEFFICIENT)
    calls = []
    engine.roots[0].register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    train(engine, in_one_tree(SAMPLES))
    train(engine, in_packs_and_an_empty_one(SAMPLES))
    assert calls == [True] + [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("mixtral", {"recomputed_blocks": 2}),
        ("qwen3-moe-mixed", {"static_shapes": True}),
        ("deepseek_v3", {"recomputed_blocks": 2}),
        slow("gemma4-moe", {}),
        slow("nemotron_h", {}),
    ],
)
def test_the_loads_are_the_tokens_that_transformers_gives_each_expert(zoo, kind, settings):
    folder = folder_of(zoo, kind)
    engine = engine_of(folder, LoraArgs(2, 1.5), **settings)
    want = stock_loads(load_stock(folder), SAMPLES).flatten().tolist()
    splits = [in_packs_and_an_empty_one] + [behind_trunks] * ("static_shapes" not in settings)
    for split in splits:
        train(engine, split(SAMPLES))
        engine.evaluate(split(SAMPLES), Supervised())
        assert engine.balance.local_loads().tolist() == want
    assert engine.balance.aux_loss is None


@pytest.mark.slow
def test_experts_that_route_by_themselves_are_counted_at_their_router(zoo):
    folder = stock.saved(zoo, "llama4")
    model = load_stock(folder)
    scores = {layer.feed_forward.router: [] for layer in model.model.layers}
    for router in scores:
        router.register_forward_hook(lambda module, _, outputs: scores[module].append(outputs[0]))
    for sample in SAMPLES:
        model(input_ids=torch.tensor(sample.inputs)[None], use_cache=False)
    want = torch.cat([(torch.cat(each) > 0).sum(0) for each in scores.values()])
    engine = engine_of(folder, LoraArgs(2, 1.5), recomputed_blocks=1)
    train(engine, BatchSchedule([forest([sample]) for sample in SAMPLES]))
    assert engine.balance.local_loads().tolist() == want.tolist()


@pytest.mark.parametrize(
    "kind, backend",
    [
        pytest.param("mixtral", "aot_eager", marks=pytest.mark.extended),
        slow("gpt_oss", "aot_eager"),
        slow("mixtral", "inductor"),
    ],
)
def test_compiled_blocks_count_once_and_balance_as_eager_ones(
    zoo, theirs, monkeypatch, kind, backend
):
    torch._dynamo.reset()
    whole = functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", whole)
    folder = folder_of(zoo, kind)
    keys = dict(aux_loss_coef=COEFFICIENT, compile=True, recomputed_blocks=1, keeps_trunks=True)
    engine = engine_of(folder, **keys)
    network = engine.roots[0].stage.network
    assert network.compilable() == list(network.blocks().values())
    assert_matches(engine, behind_trunks(SAMPLES), *theirs(kind))
    want = stock_loads(load_stock(folder), SAMPLES)
    assert engine.balance.local_loads().tolist() == want.flatten().tolist()


def test_the_busiest_rank_is_found_for_each_block(zoo):
    balance = engine_of(zoo.hf("mixtral"), LoraArgs(2, 1.5)).balance
    loads = torch.tensor([5.0, 3, 2, 0, 0, 0, 1, 9])  # another rank is busiest in each block
    assert balance.figures(loads, expert_ranks=1) == {"experts": 8, "idle_experts": 3}
    figures = balance.figures(loads, expert_ranks=2)
    assert (figures["busiest_rank_share"], figures["even_rank_share"]) == (18 / 20, 1 / 2)


def test_a_dense_model_counts_nothing(zoo):
    assert engine_of(zoo.hf("llama")).balance is None
