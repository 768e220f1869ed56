"""generate and verify run on the training engine: sharded under torchrun, and still quantised."""

import io
import re

import numpy as np
import peft
import pytest
import torch

from finetune import api
from finetune.backends.cpu import CpuRuntime
from finetune.backends.cuda import backend_for_gpu
from finetune.backends.detection import start_on_device, usable_device
from finetune.errors import NonFinite, OutOfMemory, UserError
from finetune.inference import saved_model
from finetune.inference.generator import Generator
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel, as_base_model, default_dtype, load_engine
from model.batch import forest
from model.loss import Outputs
from model.sample import Sample
from tests.support import tiny
from tests.support.launch import execute, run, torchrun
from tests.support.reference import TOKENS, assert_logits, our_generator, our_logits, their_logits
from utils import export, generate


@pytest.fixture(scope="module")
def quantised(zoo, tmp_path_factory):
    keys = {"lora__dora": True, "lora__train_embeddings": True, "optim__lr": 2e-2}
    return run(zoo.config(tmp_path_factory.mktemp("nf4") / "run", quantize="nf4", **keys))


def test_a_quantised_run_stays_quantised_and_answers_as_its_export_does(quantised, tmp_path):
    generator = our_generator(None, quantised, 12)
    held = generator.engine.parameters
    projections = generator.engine.blueprint.backbone.projections
    places = generator.engine.fusion.places
    assert {held[places[name].held].dtype for name in projections} == {torch.uint8}

    export.main(["--checkpoint", str(quantised), "--format", "hf", "--out", str(tmp_path / "out")])
    merged = tiny.load_hf(tmp_path / "out")
    assert_logits(our_logits(None, quantised, merge=True), their_logits(merged))
    (((answer,),),) = generator.answer_all([TOKENS[:12]])
    ours = answer.content
    padding = list(range(generator.saved.codec.size, tiny.VOCAB))
    theirs = merged.generate(
        torch.tensor(TOKENS[None, :12]), max_new_tokens=12, do_sample=False, suppress_tokens=padding
    )
    assert ours and ours == [token for token in theirs[0, 12:].tolist() if token != 2]


def test_the_base_of_a_quantised_run_is_verified_unquantised(zoo, quantised):
    base = SavedModel.of(SavedModel(None, quantised).base, None)
    engine = load_engine(CpuRuntime(), base, torch.float32)
    want = tiny.load_hf(zoo.hf()).model.layers[1].mlp.down_proj.weight
    assert torch.equal(engine.parameters["layers.1.feed_forward.w2.weight"], want)


@pytest.mark.parametrize("merge", [False, True])
def test_another_trainers_adapter_on_joined_projections_and_the_head_applies(zoo, tmp_path, merge):
    folder = zoo.hf("falcon-40b", tie_word_embeddings=False)
    targets = ["query_key_value", "lm_head"]
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(tiny.load_hf(folder), config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_logits(our_logits(folder, tmp_path, merge=merge), their_logits(model))


def test_two_ranks_chat_as_one_does(quantised, capsys, monkeypatch):
    arguments = ["--checkpoint", str(quantised), "--compare", "--max_tokens", "6"]
    arguments += ["--temperature", "0.8", "--seed", "3"]
    monkeypatch.setattr("sys.stdin", io.StringIO("green\nslow\n"))
    capsys.readouterr()
    generate.main(arguments)
    alone = capsys.readouterr().out
    sharded = execute([*torchrun(2), "-m", "utils.generate", *arguments], input="green\nslow\n")
    assert sharded.stdout == alone and alone.count("tuned: ") == 2


@pytest.mark.slow
def test_two_ranks_verify_and_each_holds_half(quantised, tmp_path):
    script = tmp_path / "verify_and_weigh.py"
    script.write_text(
        "from finetune import command\n"
        "from finetune.inference import verify\n"
        "from utils.verify import main\n"
        "load = verify.load_engine\n"
        "def weighed(*args, **options):\n"
        "    engine = load(*args, **options)\n"
        "    held = engine.parameters['layers.0.feed_forward.w13.weight']\n"
        "    print(f'holds {len(held.to_local())} of {len(held)} rows as {held.dtype};')\n"
        "    return engine\n"
        "verify.load_engine = weighed\n"
        "command.run(main)\n"
    )
    command = [*torchrun(2), script, "--checkpoint", quantised, "--batches", "2"]
    out = execute(command, env={"PYTHONPATH": "."}).stdout
    assert out.count("holds 128 of 256 rows as torch.uint8;") == 2
    assert len(re.findall(r"loss error \S+  ok", out)) == 2 and out.count("Passed") == 1


def test_any_device_that_pytorch_has_can_be_named_but_not_shared():
    assert start_on_device(usable_device("meta")).device.torch_device == torch.device("meta")
    with pytest.raises(UserError, match="Device nosuch can't be used"):
        usable_device("nosuch")
    with pytest.raises(UserError, match="Several ranks can't share device cuda:1"):
        start_on_device(torch.device("cuda:1"), store=object())


def test_generate_runs_alone_in_the_shell_of_a_training_job(zoo, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    generate.main(["--model", str(zoo.hf()), "--prompt", "a", "--prompt", "b", "--max_tokens", "1"])
    assert "> b" in capsys.readouterr().out


def logits_of(engine):
    batch = forest([Sample(TOKENS[:12], np.ones(12, bool))])
    return engine.infer(engine.inputs(batch), Outputs.logits)


def engine_of(saved, dtype=torch.float32):
    return load_engine(CpuRuntime(), saved, dtype, merge=False, longest_microbatch=12)


def assert_switches(saved, base, tuned):
    engine = engine_of(saved)
    assert (base - tuned).abs().max() > 1e-2
    for _ in range(2):
        with as_base_model(engine, saved):
            torch.testing.assert_close(logits_of(engine), base)
        torch.testing.assert_close(logits_of(engine), tuned)


def test_a_quantised_run_is_compared_with_its_quantised_base(zoo, quantised):
    saved = SavedModel(None, quantised)
    base = logits_of(engine_of(SavedModel(str(zoo.hf()), None, quantize="nf4")))
    assert_switches(saved, base, logits_of(engine_of(saved)))


def test_one_engine_answers_as_peft_does_with_and_without_the_adapter(zoo, tmp_path):
    folder = zoo.hf(tie_word_embeddings=False)
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.load_hf(folder), config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    ids = torch.tensor(TOKENS[None, :11])
    with torch.no_grad():
        tuned = model(ids).logits[0]
        with model.disable_adapter():
            base = model(ids).logits[0]
    assert_switches(SavedModel(str(folder), tmp_path), base, tuned)


@pytest.mark.parametrize("kind", ["dora", "token rows", "full"])
def test_one_engine_answers_as_the_base_whatever_was_trained(zoo, tmp_path, kind):
    model = tiny.load_hf(zoo.hf())
    ids = torch.tensor(TOKENS[None, :11])
    base = model(ids).logits[0].detach()
    if kind != "full":
        rows = ids[0, :2].unique().tolist() if kind == "token rows" else None
        keys = {"use_dora": kind == "dora", "trainable_token_indices": rows}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"], **keys))
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    assert_switches(SavedModel(str(zoo.hf()), tmp_path), base, model(ids).logits[0].detach())


def test_compare_builds_one_engine(quantised, monkeypatch):
    built = []
    build = saved_model.build_engine
    monkeypatch.setattr(saved_model, "build_engine", lambda *args: built.append(1) or build(*args))
    generate.main(["--checkpoint", str(quantised), "--compare", "--prompt=a", "--max_tokens=1"])
    assert len(built) == 1


def test_quantize_applies_to_the_trained_weights_of_a_whole_model(zoo, tmp_path):
    model = tiny.load_hf(zoo.hf())
    model.model.layers[0].mlp.down_proj.weight.data.mul_(-3)
    model.save_pretrained(tmp_path)
    saved = SavedModel(str(zoo.hf()), tmp_path, quantize="int8")
    engine = engine_of(saved)
    assert engine.parameters["layers.0.feed_forward.w2.weight"].dtype == torch.int8
    want = model(torch.tensor(TOKENS[None, :11])).logits[0]
    assert (logits_of(engine) - want).norm() < 0.05 * want.norm()
    assert saved.fingerprint != SavedModel(str(zoo.hf()), tmp_path).fingerprint
    with pytest.raises(UserError, match="quantize should be int8, nf4 or fp8"):
        api.generate(model=zoo.hf(), prompts="a", quantize="int4")


def test_running_out_of_memory_gives_advice(zoo, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(saved_model, "load_base", full)
    with pytest.raises(OutOfMemory, match="--quantize int8 or nf4.*torchrun"):
        generate.main(["--model", str(zoo.hf()), "--prompt", "a"])
    with pytest.raises(OutOfMemory, match="--quantize"):
        api.generate(model=zoo.hf(), prompts="a")
    with pytest.raises(OutOfMemory, match="--loss_only"):
        api.evaluate(model=zoo.hf(), data=zoo.eval)


@pytest.mark.parametrize("card, want", [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_bfloat16_model_runs_in_the_cards_own_type(zoo, card, want):
    runtime = CpuRuntime()
    runtime.backend = backend_for_gpu(card, 2**16)
    assert default_dtype(runtime, SavedModel(str(zoo.hf(dtype=torch.bfloat16)), None), None) == want


def test_an_overflow_of_float16_stops_generation(zoo):
    saved = SavedModel(str(zoo.hf()), None)
    engine = engine_of(saved, torch.float16)
    engine.parameters["layers.0.attention_norm.weight"].data.fill_(6e4)
    with pytest.raises(NonFinite, match="--dtype bfloat16"):
        next(Generator(engine, saved, Sampling(1)).answer_all([np.array([3, 4])]))
