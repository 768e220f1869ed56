"""Context parallelism on the transformers backbone, against one process."""

import itertools

import pytest
import torch
import transformers
from transformers.models.granite import modeling_granite as granite
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3_vl

from finetune.backends.cpu import CPU
from finetune.config.parsing import config_from
from finetune.errors import UserError
from finetune.parallel.layout import AXES, Layout
from finetune.plan import estimate
from finetune.planning.validation import refuse_what_cannot_run, working_layouts
from finetune.weights.opening import open_base
from model.hf.simulated_ranks import run_on_ranks
from model.hf.stock import Unsupported
from tests.support import stock, tiny, vision
from tests.support.image_runs import assert_as_in_peft, image_config
from tests.support.launch import assert_same_run, facts, run_cases
from tests.support.pairs import pair_config
from tests.support.rollouts import assert_same_rollout_run, grpo_config, talker

TWO = {"context": 2}
FOUR = {"context": 4}
RESHARD = {"reshard": True}
TRUNKS = {"pass_size": 14}
UNCHECKPOINTED = {"checkpoint": False}
# Only the last block has adapters. In a step of three records only one rank has a trunk, and that
# must not take it back through the other blocks.
LATE_ADAPTERS = {"lora__targets": ["q_proj", "v_proj"], "lora__scaling": 6.5, "records_per_step": 8}
IMAGES = {"objective": "images"}
TOWER = IMAGES | {"lora__vision": True, "lora__targets": ["down_proj"]}
FULL = {"lora__enable": False, "optim__lr": 3e-4}
# name: a model, and changes to its config
VARIANTS = {
    "qwen3_5-deep": (
        "qwen3_5",
        {
            "text_config": stock.DELTA
            | {"num_hidden_layers": 4, "layer_types": [stock.L, stock.L, stock.L, stock.A]}
        },
    ),
    # Its samples are longer than 16 tokens, and many of its slices are not.
    "dynamic-rope": (
        "granite",
        {
            "max_position_embeddings": 16,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
        },
    ),
}
# name: ranks, model, parallel keys, keys of both runs, keys of the parallel run alone
CASES = {
    "qwen3_5": (4, "qwen3_5", FOUR, {}, TRUNKS),
    "gemma4-fsdp": (4, "gemma4", TWO | RESHARD, {}, TRUNKS),
    "gpt_oss-expert": (4, "gpt_oss", TWO | {"expert": 4}, {}, TRUNKS),
    "late-adapters-fsdp": (4, "qwen3_5-deep", TWO | RESHARD, LATE_ADAPTERS, TRUNKS),
    "qwen3_5-2": (2, "qwen3_5", TWO, {}, UNCHECKPOINTED),
    "gemma4-2": (2, "gemma4", TWO, {}, UNCHECKPOINTED),
    "gpt_oss-2": (2, "gpt_oss", TWO, {}, UNCHECKPOINTED),
    "gemma4": (4, "gemma4", FOUR, {}, TRUNKS),
    "gpt_oss": (4, "gpt_oss", FOUR, {}, TRUNKS),
    "qwen3_5-replicate": (4, "qwen3_5", TWO | {"replicate": 2}, {}, TRUNKS),
    "qwen3_5_moe-expert": (4, "qwen3_5_moe", FOUR | {"expert": 2}, {}, TRUNKS),
    "gemma4-moe": (4, "gemma4-moe", FOUR, {}, TRUNKS),
    "nemotron_h": (4, "nemotron_h", FOUR, {}, TRUNKS),
    "deepseek_v3": (2, "deepseek_v3", TWO, {}, TRUNKS),
    "lfm2": (2, "lfm2", TWO, {}, TRUNKS),
    "own-head": (2, "phi", TWO, {}, TRUNKS),
    "learned-positions": (2, "gpt2", TWO, {}, TRUNKS),
    "llama4-scaling": (2, "ministral3", TWO, {}, TRUNKS),
    "dynamic-rope": (2, "dynamic-rope", TWO, {}, {}),
    "late-adapters-no-context": (2, "qwen3_5-deep", RESHARD, LATE_ADAPTERS, TRUNKS),
    "full-sinks": (2, "gpt_oss", TWO, FULL, TRUNKS),
    "full-delta-rule": (2, "qwen3_5", TWO, FULL, TRUNKS),
    "full-mamba": (2, "nemotron_h", TWO, FULL, TRUNKS),
    "static-delta-rule": (2, "qwen3_5", TWO, {}, {"static_shapes": True}),
    "static-mamba": (2, "nemotron_h", TWO, {}, {"static_shapes": True}),
    "dpo": (2, "qwen3_5", TWO, {"objective": "dpo"}, {}),
    # Both runs share prefixes: its last step magnifies the rounding by which a tree differs.
    "grpo": (2, "qwen3_5", TWO, TRUNKS | {"objective": "grpo", "share_prefixes": True}, {}),
    "images-deepstack": (2, "qwen3_vl", TWO | RESHARD, TOWER, TRUNKS),
    "images-two-way": (2, "gemma4", TWO, IMAGES, TRUNKS),
    "compiled": (2, "qwen3_5", TWO, {"no_eval": True}, TRUNKS | {"compile": True}),
}
QUICK = ("qwen3_5", "gemma4-fsdp", "gpt_oss-expert", "late-adapters-fsdp")


def config_of(zoo, run_dir, model, objective=None, **keys):
    """Has a step of ten branching records, and then one of a single record, so that ranks idle."""
    if objective == "images":
        return image_config(zoo, run_dir, model, **keys)
    if objective == "grpo":
        return grpo_config(zoo, run_dir, talker(zoo, model), epsilon=1e-3, **keys)
    kind, changes = VARIANTS.get(model, (model, {}))
    folder = stock.saved(zoo, kind, **changes)
    keys |= {"epsilon": 1e-3, "sample_max_tokens": 3}
    keys["sample_prompts"] = ["green lamp river", "slow", "green lamp stone"]
    if objective == "dpo":
        return pair_config(zoo, run_dir, folder, **keys)
    data = {
        key: tiny.write_jsonl(zoo.root / f"context-{key}.jsonl", tiny.branching_chats(count, 14))
        for key, count in (("instruct_data", 11), ("eval_instruct_data", 3))
    }
    return zoo.config(run_dir, folder, data=data, num_epochs=1, **{"records_per_step": 10} | keys)


def case_config(zoo, root, name):
    _, model, parallel, both, own = CASES[name]
    return config_of(zoo, root / name, model, parallel=parallel, **both, **own)


@pytest.fixture(scope="module")
def launched(zoo, tmp_path_factory, request):
    """Gives a case's folder. The selected cases with the same ranks share a launch."""
    root = tmp_path_factory.mktemp("context")
    selected = [
        item.callspec.params["name"]
        for item in request.session.items
        if getattr(item, "function", None) is test_matches_one_process
    ]
    done = set()

    def launch(name):
        ranks = CASES[name][0]
        if ranks not in done:
            done.add(ranks)
            names = [each for each in selected if CASES[each][0] == ranks]
            run_cases(ranks, [case_config(zoo, root, each) for each in names])
        return root / name

    return launch


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_matches_one_process(zoo, launched, name):
    _, model, _, both, own = CASES[name]
    got = launched(name)
    if "pass_size" in both | own:
        assert max(facts(got, 0)["trunks"]) > 0
    if "compile" in own:
        assert "Compiling" in (log := (got / "run.log").read_text()) and "failed" not in log
    if both.get("objective") == "images":
        assert_as_in_peft(case_config(zoo, got.parent, name))
        return
    first = next(each for each, case in CASES.items() if (case[1], case[3]) == (model, both))
    want = got.with_name(f"single-{first}")
    if not want.exists():
        keys = {"share_prefixes": False} | UNCHECKPOINTED | both
        run_cases(1, [config_of(zoo, want, model, **keys)])
    if both.get("objective") == "grpo":
        assert_same_rollout_run(got, want)
    else:
        assert_same_run(got, want, 2e-5)


# Which models have the axis


def require_context(zoo, folder, ranks):
    config = config_from(zoo.config("unused", folder, parallel={"context": ranks}))
    refuse_what_cannot_run(config, Layout.of(config, ranks), open_base(str(folder)).backbone, CPU)


def test_the_heads_of_qwen3_5_27b_take_eight_ranks(zoo, tmp_path):
    heads = dict(num_attention_heads=24, num_key_value_heads=4)
    heads |= dict(linear_num_key_heads=16, linear_num_value_heads=48)
    transformers.Qwen3_5Config(text_config=stock.DELTA | heads).save_pretrained(tmp_path)
    require_context(zoo, tmp_path, 8)
    with pytest.raises(UserError, match="must divide the 24 heads.*parallel.context: 8"):
        require_context(zoo, tmp_path, 16)
    with pytest.raises(UserError, match="must divide the 1280 channels of its convolutions"):
        require_context(zoo, tmp_path, 3)


def test_the_heads_of_a_scan_must_divide(zoo):
    folder = stock.saved(zoo, "nemotron_h", mamba_num_heads=2)
    with pytest.raises(UserError, match="must divide the 2 heads of its recurrent layers"):
        require_context(zoo, folder, 4)


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """A proof is kept by its config, which a planted fault does not change."""
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "leak, reason",
    [
        (lambda earlier: earlier, "logits differ"),
        (lambda earlier: earlier - earlier.detach(), "the gradient of"),
    ],
)
def test_a_model_that_mixes_tokens_by_itself_is_refused(zoo, monkeypatch, own_cache, leak, reason):
    layer_forward = granite.GraniteDecoderLayer.forward

    def forward(self, x, position_ids, **kwargs):
        earlier = torch.nn.functional.pad(x, (0, 0, 1, 0))[:, :-1] * (position_ids > 0)[..., None]
        return layer_forward(self, x + leak(earlier), position_ids=position_ids, **kwargs)

    monkeypatch.setattr(granite.GraniteDecoderLayer, "forward", forward)
    folder = stock.saved(zoo, "granite")
    assert open_base(str(folder)).backbone.packs_samples
    with pytest.raises(UserError, match=f"no parallel.context, since .* on 2 ranks, {reason}"):
        require_context(zoo, folder, 2)


def test_a_model_that_runs_a_sample_at_a_time_is_refused(zoo):
    with pytest.raises(UserError, match="no parallel.context, since it is exact only a sample at"):
        require_context(zoo, stock.saved(zoo, "llama4"), 2)


def test_a_model_that_needs_an_image_whole_is_refused_only_with_images(
    zoo, tmp_path, monkeypatch, own_cache
):
    model_forward = qwen3_vl.Qwen3VLTextModel.forward

    def forward(self, *args, inputs_embeds, visual_pos_masks=None, **kwargs):
        if visual_pos_masks is not None:  # an image's later tokens differ from its first
            follows = visual_pos_masks & torch.nn.functional.pad(visual_pos_masks, (1, -1))
            inputs_embeds = inputs_embeds + follows[..., None]
        kwargs |= {"inputs_embeds": inputs_embeds, "visual_pos_masks": visual_pos_masks}
        return model_forward(self, *args, **kwargs)

    monkeypatch.setattr(qwen3_vl.Qwen3VLTextModel, "forward", forward)
    require_context(zoo, vision.saved(zoo, "qwen3_vl"), 2)
    config = config_from(image_config(zoo, tmp_path / "run", "qwen3_vl", parallel=TWO))
    with pytest.raises(UserError, match="images don't work with parallel.context, since .* logits"):
        estimate(config, devices=2, memory=80)


def test_simulated_ranks_that_differ_in_their_collectives_do_not_hang():
    def work(ranks):
        for _ in range(1 + ranks.rank):
            assert ranks.stack(torch.tensor(ranks.rank)).tolist() == [0, 1]

    with pytest.raises(Unsupported, match="would not run the same collectives"):
        run_on_ranks(2, work)


def test_the_working_layouts_are_all_those_that_are_not_refused(zoo):
    config = config_from(zoo.config("unused", zoo.hf("mixtral"), records_per_step=4))
    backbone = open_base(config.model_id_or_path).backbone

    def works(layout):
        try:
            refuse_what_cannot_run(config, layout, backbone, CPU)
        except UserError:
            return False
        return True

    every = itertools.product([1, 2, 4], repeat=len(AXES))
    layouts = [Layout(4, **dict(zip(AXES, sizes, strict=True))) for sizes in every]
    found = list(working_layouts(config, Layout(4), backbone, CPU))
    assert found == list(filter(works, layouts))
    assert Layout(4, context=4, expert=4) in found
    many = list(working_layouts(config, Layout(720), backbone, CPU))
    assert Layout(720, replicate=45, context=4, expert=2) in many
