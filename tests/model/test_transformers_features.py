"""The transformers backbone with each of the other features, and with each command."""

import copy
import json
import shutil
from functools import partial, wraps

import numpy as np
import pytest
import torch
import torch._dynamo.testing
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from finetune.config.parsing import config_from
from finetune.errors import UserError
from model.hf import scans
from model.hf.stock import plain_form
from tests.support import stock, tiny
from tests.support.against_peft import RUN_SETTINGS, compare, load_stock, mean_loss, samples_of_step
from tests.support.launch import (
    assert_never_began,
    assert_same_run,
    assert_same_tensors,
    config_file,
    facts,
    gradients,
    metric,
    newest,
    run,
    run_cases,
    weights,
)
from tests.support.quantized import write_quantized
from tests.support.reference import (
    assert_logits,
    our_logits,
    their_eval_loss,
    their_logits,
)
from tests.support.sampling import engine_of, greedy_answers
from utils import export, extend_model_vocab, merge_lora, plan, verify

slow = partial(pytest.param, marks=pytest.mark.slow)


def exported(run_dir, *more):
    out = run_dir.with_name(f"{run_dir.name}-hf")
    export.main(["--checkpoint", str(run_dir), "--format", "hf", "--out", str(out), *more])
    return out


def assert_serves_what_was_trained(zoo, run_dir, model, tolerance=1e-5):
    losses = metric(run_dir, "eval_loss", "eval")
    served = their_eval_loss(model, zoo.eval, tiny.tokenizer())
    assert served == pytest.approx(losses[-1], abs=tolerance)
    assert abs(losses[0] - losses[-1]) > 10 * tolerance


# Layouts and shapes

LAYOUTS = {
    "replicate": ("qwen3_5_moe", dict(parallel__replicate=2)),
    "static": ("nemotron_h", dict(static_shapes=True)),
    "whole": ("gpt_oss", dict(lora__enable=False, seq_len=42)),
    "alone": ("jamba", dict(checkpoint=False, seq_len=42, max_steps=2)),
}


@pytest.fixture(scope="module")
def on_two_ranks(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    configs = [layout_case(zoo, root, name, ranks=2) for name in LAYOUTS]
    run_cases(2, configs)
    return root


def layout_case(zoo, root, name, ranks):
    kind, keys = LAYOUTS[name]
    if ranks == 1:
        keys = {key: keys[key] for key in keys.keys() - {"parallel__replicate", "static_shapes"}}
    common = dict(sample_prompts=["green lamp", "slow"], sample_max_tokens=3, epsilon=1e-3)
    settings = common | keys | {"num_microbatches": 2 // ranks}
    return zoo.config(root / f"{name}-{ranks}", stock.saved(zoo, kind), **settings)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.extended
def test_two_ranks_train_as_one_does(zoo, on_two_ranks, name):
    run_cases(1, [layout_case(zoo, on_two_ranks, name, ranks=1)])
    assert_same_run(on_two_ranks / f"{name}-2", on_two_ranks / f"{name}-1", 2e-5)


@pytest.mark.extended
def test_each_rank_holds_half_of_the_frozen_weights(zoo, on_two_ranks):
    whole = (stock.saved(zoo, "nemotron_h") / "model.safetensors").stat().st_size
    held = sum(facts(on_two_ranks / "static-2", 0)["frozen"].values())
    assert 0.45 * whole < held < 0.55 * whole


def test_a_fully_tuned_model_is_served_as_trained(zoo, on_two_ranks):
    run_dir = on_two_ranks / "whole-2"
    sinks = [grad for name, grad in gradients(run_dir).items() if name.endswith("sinks")]
    assert sinks and all(grad.abs().min() > 0 for grad in sinks)
    assert_logits(our_logits(None, run_dir), their_logits(load_stock(newest(run_dir) / "hf")))


@pytest.mark.parametrize("kind", ["qwen3_5_moe", slow("lfm2"), slow("gpt2"), slow("nemotron_h")])
def test_static_shapes_are_the_same_in_every_step(zoo, tmp_path, kind):
    keys = dict(model=stock.saved(zoo, kind), no_eval=True, batch_size=2, epsilon=1e-3, max_steps=2)
    static = zoo.config(tmp_path / "static", static_shapes=True, watch_shapes=True, **keys)
    run_cases(1, [static, zoo.config(tmp_path / "plain", **keys)])
    assert_same_tensors(gradients(tmp_path / "static"), gradients(tmp_path / "plain"), 2e-5)
    first, second = facts(tmp_path / "static", 0)["operators"]
    assert first == second
    assert not [seen for seen in first if "nonzero" in seen[0] or "bincount" in seen[0]]


@pytest.mark.parametrize(
    "keys, message",
    [
        (dict(static_shapes=True), "static_shapes.* does not work with this model: in a pack"),
        (dict(compile=True), "compile: true does not work with this model"),
        (dict(lora__targets=["qproj"]), "qproj is unknown. Did you mean q_proj"),
        (dict(backbone="native"), "jamba is not supported.* backbone: transformers"),
    ],
)
def test_what_a_model_cannot_have_is_refused_by_name(zoo, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        run(zoo.config(tmp_path / "run", stock.saved(zoo, "jamba"), **keys))
    assert_never_began(tmp_path / "run")


def test_xla_refuses_blocks_that_share_keys_and_values(zoo, tmp_path):
    def planned(kind):
        config = zoo.config(tmp_path / kind, stock.saved(zoo, kind), device="xla")
        return plan.main([str(config_file(config)), "--memory", "16"])

    assert planned("gpt_oss") == 0
    with pytest.raises(UserError, match="device: xla can't train this model, whose blocks share"):
        planned("gemma4")


def test_an_unknown_target_is_refused_on_the_native_backbone_too(zoo, tmp_path):
    with pytest.raises(UserError, match="qproj is unknown. Did you mean q_proj"):
        run(zoo.config(tmp_path / "run", lora__targets=["qproj"]))


def test_a_sample_past_learned_positions_is_refused(zoo, tmp_path):
    with pytest.raises(UserError, match="positions for 16 tokens.* Set seq_len: 16"):
        run(zoo.config(tmp_path / "run", stock.saved(zoo, "gpt2", n_positions=16)))


# Adapters, precision and compilation


@pytest.mark.parametrize(
    "kind, keys",
    [
        ("gpt_oss", dict(quantize="nf4", lora__dropout=0.1)),
        slow("gemma4-moe", dict(quantize="int8")),
        slow("jamba", dict(quantize="int8")),
        slow("llama4", dict(quantize="int8")),
        slow("gpt2", dict(quantize="int8", lora__dora=True)),
    ],
)
def test_a_quantised_run_is_served_as_trained(zoo, tmp_path, kind, keys):
    run_dir = run(zoo.config(tmp_path / "run", stock.saved(zoo, kind), **keys))
    merged = load_stock(exported(run_dir))
    assert_serves_what_was_trained(zoo, run_dir, merged)
    assert_logits(our_logits(None, run_dir), their_logits(merged))


@pytest.mark.parametrize(
    "kind, keys",
    [
        ("deepseek_v3", dict(lora__dora=True, lora__train_embeddings=True)),
        ("gpt_oss", dict(lora__targets=["wq", "experts.down_proj"], lora__dropout=0.1)),
        slow("gemma4", dict(lora__train_embeddings=True)),
        slow("gpt2", dict(lora__train_embeddings=True, lora__dora=True)),
        slow("laguna", {}),
        slow("phi", dict(lora__train_embeddings=True)),
        slow("qwen3_5_moe", dict(lora__targets=["gate_proj", "up_proj"])),
    ],
)
def test_each_kind_of_adapter_loads_in_peft_and_in_our_commands(zoo, tmp_path, kind, keys):
    base = stock.saved(zoo, kind)
    run_dir = run(zoo.config(tmp_path / "run", base, **keys))
    adapter = newest(run_dir) / "peft"
    adapted = PeftModel.from_pretrained(load_stock(base), adapter).eval()
    assert_serves_what_was_trained(zoo, run_dir, adapted)
    arguments = [
        "--initial_model_ckpt",
        base,
        "--lora_ckpt",
        adapter,
        "--dump_ckpt",
        tmp_path / "out",
    ]
    merge_lora.main(list(map(str, arguments)))
    assert_serves_what_was_trained(zoo, run_dir, load_stock(tmp_path / "out"))


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt_oss"])
def test_an_adapter_that_peft_trained_on_fused_experts_is_read(zoo, tmp_path, family):
    base = zoo.hf(family) if family in tiny.FAMILIES else stock.saved(zoo, family)
    settings = LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=["q_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        init_lora_weights=False,
    )
    adapted = get_peft_model(load_stock(base), settings).eval()
    adapted.save_pretrained(tmp_path)
    for merge in (False, True):
        assert_logits(our_logits(base, tmp_path, merge=merge), their_logits(adapted))


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("kind", ["nemotron_h", slow("gemma4"), slow("gpt2"), slow("qwen3_5")])
def test_bfloat16_is_as_near_float32_as_it_is_in_transformers(zoo, tmp_path, kind, lora):
    def error(gradients_in):
        dtypes = ("bfloat16", "float32")
        got, want = (torch.cat([g.flatten().float() for g in gradients_in(d)]) for d in dtypes)
        return (got - want).norm() / want.norm()

    base = stock.saved(zoo, kind, torch.bfloat16)
    config = zoo.config(tmp_path, base, max_steps=1, no_eval=True, lora__enable=lora)

    def ours(dtype):
        run_cases(1, [config | {"dtype": dtype, "run_dir": str(tmp_path / dtype)}])
        return gradients(tmp_path / dtype).values()

    def theirs(dtype):
        model = load_stock(base, getattr(torch, dtype))
        mean_loss(model, samples_of_step(1, config_from(config), ranks=1)).backward()
        adapted = [p for name, p in model.named_parameters() if p.ndim > 1 and ".0." in name]
        return [p.grad for p in (adapted if lora else model.parameters()) if p.grad is not None]

    assert 1e-4 < error(ours) < 1.5 * error(theirs)


@pytest.mark.parametrize("kind", ["gpt_oss", slow("gemma4"), slow("qwen3_5"), slow("deepseek_v3")])
@pytest.mark.extended
def test_compiled_blocks_train_as_eager_ones(zoo, tmp_path, capsys, monkeypatch, kind):
    graphs = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=graphs))
    keys = dict(model=stock.saved(zoo, kind), static_shapes=True, no_eval=True, epsilon=1e-3)
    run_cases(1, [zoo.config(tmp_path / str(on), compile=on, **keys) for on in (True, False)])
    assert "failed their check" not in capsys.readouterr().err
    assert 0 < graphs.frame_count <= 16
    assert_same_tensors(gradients(tmp_path / "True"), gradients(tmp_path / "False"), 1e-4)


@pytest.mark.parametrize("family", ["llama3", slow("gemma3-vision"), slow("mistral-window")])
def test_a_native_family_has_the_same_losses_on_either_backbone(zoo, tmp_path, family):
    names = ("native", "transformers")
    for name in names:
        run(zoo.config(tmp_path / name, zoo.hf(family), backbone=name))
    first, second = (metric(tmp_path / name) for name in names)
    assert first == pytest.approx(second, abs=1e-5)
    with pytest.raises(UserError, match="backbone was native, and is now transformers"):
        run(zoo.config(tmp_path / "native", zoo.hf(family), backbone="transformers"))
    merged = tiny.load_hf(exported(tmp_path / "transformers"))
    assert_serves_what_was_trained(zoo, tmp_path / "transformers", merged)


@pytest.mark.parametrize(
    "kind, scheme",
    [
        ("gpt_oss", "mxfp4"),
        ("qwen3_5_moe", "fp8-block"),
        slow("deepseek_v4", "deepseek-v4"),
        slow("deepseek_v3", "fp8-ragged"),
        slow("mistral3", "fp8-tensor"),
        slow("phi3", "nf4-double"),
    ],
)
@pytest.mark.quick_every(4)
def test_a_quantised_checkpoint_trains_as_its_twin(zoo, tmp_path, kind, scheme):
    source = stock.saved(zoo, kind, torch.bfloat16)
    quantized, twin = write_quantized(source, tmp_path, scheme)
    runs = [
        run(zoo.config(tmp_path / f"run-{base.name}", base, max_steps=2))
        for base in (quantized, twin)
    ]
    assert metric(runs[0]) == metric(runs[1])
    before = metric(runs[0], "eval_loss", "eval")[0]
    assert before == pytest.approx(
        their_eval_loss(load_stock(twin), zoo.eval, tiny.tokenizer()), abs=1e-5
    )
    assert_serves_what_was_trained(
        zoo, runs[0], load_stock(exported(runs[0], "--dtype", "float32"))
    )


def with_longrope(zoo):
    factors = dict(short_factor=[1.0] * 8, long_factor=[4.0] * 8)
    rope = dict(
        rope_type="longrope", rope_theta=1e4, original_max_position_embeddings=24, **factors
    )
    return stock.saved(zoo, "phi3", rope_parameters=rope, original_max_position_embeddings=24)


def test_past_longropes_threshold_each_sample_runs_alone(zoo, tmp_path, capsys):
    base = with_longrope(zoo)
    config = zoo.config(tmp_path / "run", base, no_eval=True, batch_size=2) | RUN_SETTINGS
    run(config)
    assert "Each sample runs alone" in capsys.readouterr().err
    errors = compare(config_from(config), ranks=1)
    assert errors.loss < 1e-5 and errors.gradient < 5e-4


def test_a_dynamic_rope_forgets_the_samples_before(zoo, tmp_path):
    rope = dict(rope_type="dynamic", rope_theta=1e4, factor=8.0)
    base = stock.saved(zoo, "granite", rope_parameters=rope, max_position_embeddings=12)
    config = zoo.config(tmp_path / "run", base, no_eval=True, batch_size=2, max_steps=1)
    model = load_stock(base)
    samples = samples_of_step(1, config_from(config), ranks=1)
    counts = [sample.loss_mask.sum() for sample in samples]
    losses = [mean_loss(copy.deepcopy(model), [sample]).item() for sample in samples]
    assert metric(run(config)) == pytest.approx([np.average(losses, weights=counts)], abs=1e-5)


def test_an_answer_may_cross_longropes_threshold(zoo):
    base = with_longrope(zoo)
    prompt = list(range(40, 60))
    (answer,) = greedy_answers(engine_of(base), [prompt], 12)
    model = load_stock(base)
    assert answer == [their_logits(model, prompt + answer[:n])[-1].argmax() for n in range(12)]


def test_a_wrong_tuned_scan_is_dropped(zoo, tmp_path, capsys, monkeypatch):
    config = zoo.config(tmp_path, stock.saved(zoo, "qwen3_5_moe"), no_eval=True, max_steps=1)
    monkeypatch.setattr(scans, "has_tuned_kernel", lambda name: True)
    monkeypatch.setattr("model.kernels.cpu.scans.takes_delta_rule", lambda *inputs: False)
    for other in ("qwen3_5_moe", "nemotron_h"):
        run(
            config
            | dict(model_id_or_path=str(stock.saved(zoo, other)), run_dir=str(tmp_path / other))
        )
    assert "failed its check" not in capsys.readouterr().err

    name = "torch_chunk_gated_delta_rule"
    plain = plain_form(getattr(modeling_qwen3_5_moe, name))

    @wraps(plain)
    def tuned(*args, **kwargs):
        out, state = plain(*args, **kwargs)
        return out, None if state is None else state.detach()

    monkeypatch.setattr(modeling_qwen3_5_moe, name, plain)  # so that it is restored
    scans.wrap(modeling_qwen3_5_moe, name, tuned)
    run(config | dict(run_dir=str(tmp_path / "wrong")))
    assert f"A tuned kernel failed its check ({name}: the relative" in capsys.readouterr().err
    norms = [metric(tmp_path / folder, "grad_norm") for folder in ("wrong", "qwen3_5_moe")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-6)


def test_experts_are_exported_the_way_round_that_the_base_has_them(zoo, tmp_path):
    base = shutil.copytree(stock.saved(zoo, "qwen3_vl_moe"), tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    in_memory = load_stock(base).state_dict()
    for name in tensors:
        if ".experts." in name:
            tensors[name] = in_memory[name].mT.contiguous()
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    export.main(["--model", str(base), "--format", "hf", "--out", str(tmp_path / "out")])
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), tensors, 0)


def test_mistral3_has_a_head_of_its_own_unless_its_config_ties_it(zoo, tmp_path):
    base = shutil.copytree(stock.saved(zoo, "mistral3"), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    del config["tie_word_embeddings"]
    (base / "config.json").write_text(json.dumps(config))
    assert_logits(our_logits(base), their_logits(load_stock(stock.saved(zoo, "mistral3"))))


# Commands


@pytest.fixture(scope="module")
def hybrid_run(zoo, tmp_path_factory):
    base = stock.saved(zoo, "qwen3_5_moe")
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (base / name).write_text(json.dumps({"patch_size": 2}))
    return run(zoo.config(tmp_path_factory.mktemp("hybrid") / "run", base))


def test_a_stopped_run_resumes_to_the_same_weights(zoo, tmp_path, hybrid_run):
    config = zoo.config(tmp_path / "run", stock.saved(zoo, "qwen3_5_moe"), quiet=True)
    run_cases(1, [config | {"stop_after": 1}, config])
    assert_same_tensors(weights(tmp_path / "run"), weights(hybrid_run), 1e-6)


def test_verify_passes_and_the_export_keeps_the_processor(hybrid_run):
    out = exported(hybrid_run)
    assert (out / "preprocessor_config.json").exists()
    assert (out / "video_preprocessor_config.json").exists()
    arguments = ["--checkpoint", str(hybrid_run), "--batches", "2", "--seq_len", "64"]
    assert verify.main(arguments) == 0
    assert verify.main([*arguments, "--baseline", str(out)]) == 0


@pytest.mark.parametrize(
    "kind, message", [("gguf", "convert_hf_to_gguf.py"), ("mistral", "--format hf")]
)
def test_native_formats_are_refused_with_the_way_round(zoo, tmp_path, kind, message):
    base = stock.saved(zoo, "nemotron_h")
    with pytest.raises(UserError, match=message):
        export.main(["--model", str(base), "--format", kind, "--out", str(tmp_path / "out")])


@pytest.mark.parametrize(
    "kind", ["qwen3_5_moe", "nemotron_h", "gemma4", "gpt_oss", "jamba", "gpt2"]
)
def test_generation_gives_the_tokens_of_transformers(zoo, kind):
    base = stock.saved(zoo, kind)
    prompts = [list(range(40, 51)), [7, 9], [*range(40, 47), 7], list(range(40, 44)), [7, 9]]
    answers = greedy_answers(engine_of(base), prompts, 6)
    model = load_stock(base)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = their_logits(model, [*prompt, *answer])
        assert answer == logits[len(prompt) - 1 : -1].argmax(-1).tolist() and len(answer) == 6


@pytest.mark.parametrize("kind", ["gemma4", slow("phi"), slow("gpt2"), slow("qwen3_5_moe")])
def test_added_tokens_change_no_logit_and_can_be_trained(zoo, tmp_path, kind):
    base = stock.saved(zoo, kind)
    out = tmp_path / "extended"
    (tmp_path / "tokens.txt").write_text(
        "\n".join([*[f"<new{n}>" for n in range(8)], "river stone"])
    )
    arguments = ["--original_model_ckpt", base, "--extended_model_ckpt", out]
    extend_model_vocab.main(list(map(str, [*arguments, "--add_tokens", tmp_path / "tokens.txt"])))
    known = len(tiny.tokenizer())
    logits = their_logits(load_stock(out))
    assert logits.shape[1] == known + 9 > tiny.VOCAB
    assert_logits(logits[:, :known], their_logits(load_stock(base))[:, :known])

    run_dir = run(zoo.config(tmp_path / "run", out, lora__train_embeddings="new"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    served = their_eval_loss(load_stock(exported(run_dir)), zoo.eval, tokenizer)
    assert served == pytest.approx(metric(run_dir, "eval_loss", "eval")[-1], abs=1e-5)


@pytest.mark.slow
def test_the_real_gpt2_trains_and_exports(tmp_path):
    model = "openai-community/gpt2"
    text = "The lighthouse keeper counts seven green lamps before she sleeps."
    data = tiny.write_jsonl(tmp_path / "texts.jsonl", [{"text": text}] * 8)
    config = dict(model_id_or_path=model, run_dir=str(tmp_path / "run"), device="cpu", seq_len=64)
    run_dir = run(
        config | dict(data=dict(data=data, eval_data=data), max_steps=12, optim=dict(lr=2e-3))
    )
    before, after = metric(run_dir, "eval_loss", "eval")
    assert after < before / 2

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = torch.tensor([[*tokenizer(text)["input_ids"], tokenizer.eos_token_id]])
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    assert base(ids, labels=ids).loss.item() == pytest.approx(before, abs=1e-4)
    adapted = PeftModel.from_pretrained(base, newest(run_dir) / "peft")
    for served in (adapted, load_stock(exported(run_dir))):
        assert served(ids, labels=ids).loss.item() == pytest.approx(after, abs=1e-4)
