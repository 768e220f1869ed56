"""generate and verify run on the training engine: sharded under torchrun, and still quantised."""

import io
import re

import peft
import pytest
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.backends.detection import start_on_device, usable_device
from finetune.errors import UserError
from finetune.inference.saved_model import SavedModel, load_engine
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
    places = generator.engine.holding.places
    assert {held[places[name].held].dtype for name in projections} == {torch.uint8}

    export.main(["--checkpoint", str(quantised), "--format", "hf", "--out", str(tmp_path / "out")])
    merged = tiny.load_hf(tmp_path / "out")
    assert_logits(our_logits(None, quantised, merge=True), their_logits(merged))
    *_, ours = generator.tokens(TOKENS[:12].tolist())
    padding = list(range(generator.vocab_size, tiny.VOCAB))
    theirs = merged.generate(
        torch.tensor(TOKENS[None, :12]), max_new_tokens=12, do_sample=False, suppress_tokens=padding
    )
    assert ours and ours == [token for token in theirs[0, 12:].tolist() if token != 2]


def test_the_base_of_a_quantised_run_is_compared_unquantised(zoo, quantised):
    engine = load_engine(CpuRuntime(), SavedModel(None, quantised), torch.float32, tuned=False)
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
    assert start_on_device(usable_device("meta")).device.place == torch.device("meta")
    with pytest.raises(UserError, match="Device nosuch can't be used"):
        usable_device("nosuch")
    with pytest.raises(UserError, match="Several ranks can't share device cuda:1"):
        start_on_device(torch.device("cuda:1"), store=object())


def test_generate_runs_alone_in_the_shell_of_a_training_job(zoo, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    generate.main(["--model", str(zoo.hf()), "--prompt", "a", "--prompt", "b", "--max_tokens", "1"])
    assert "> b" in capsys.readouterr().out
