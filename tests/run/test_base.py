"""A run knows its base: it uses the same one again, or refuses by name."""

import json
import shutil

import pytest
import torch

from finetune.checkpoint import format
from finetune.checkpoint.locating import find, open_model
from finetune.errors import UserError
from finetune.export.merge_lora import merge_files
from tests.support import tiny
from tests.support.hub import REPO, serving
from tests.support.launch import assert_same_tensors, metric, newest, run, run_cases, weights
from utils import export, generate, verify

OTHER_TEMPLATE = "{{ 'Be brief. ' }}" + tiny.TEMPLATE


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture
def model(zoo, tmp_path):
    return shutil.copytree(zoo.hf(), tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def begin(zoo, tmp_path, model, **changes):
    config = zoo.config(tmp_path / "run", model, **{"no_eval": True} | changes)
    run_cases(1, [config | {"stop_after": 1}])
    return config


def exported(checkpoint, out, *flags):
    export.main(["--checkpoint", str(checkpoint), "--format", "hf", "--out", str(out), *flags])
    return out


def assert_all_refuse(config, tmp_path, message):
    run_dir = tmp_path / "run"
    for use in (
        lambda: run(config),
        lambda: exported(run_dir, tmp_path / "out"),
        lambda: exported(newest(run_dir) / "peft", tmp_path / "out"),
        lambda: merge_files(config["model_id_or_path"], run_dir, tmp_path / "out", None),
        lambda: generate.main(["--checkpoint", str(run_dir), "--prompt", "a", "--device", "cpu"]),
        lambda: verify.main(["--checkpoint", str(run_dir), "--device", "cpu"]),
    ):
        with pytest.raises(UserError, match=message):
            use()
    assert not (tmp_path / "out").exists()


def change_everything(model):
    edit(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 7.0})
    (model / "chat_template.jinja").write_text(OTHER_TEMPLATE)


@pytest.mark.parametrize("ending, is_offline", [("", False), ("@main", False), ("", True)])
def test_a_new_commit_changes_nothing(zoo, tmp_path, hub, model, ending, is_offline):
    commit = hub.commit(model)
    config = begin(zoo, tmp_path, REPO + ending)
    change_everything(model)
    hub.commit(model)
    open_model(REPO, None)  # the cache now has the new one as main
    if is_offline:
        hub.go_offline()
    else:
        hub.use_cache("another machine's")
    run_cases(1, [config | {"stop_after": 2}])
    run(config)
    unbroken = run(zoo.config(tmp_path / "unbroken", no_eval=True))
    assert_same_tensors(weights(tmp_path / "run"), weights(unbroken), 0)

    out = exported(tmp_path / "run", tmp_path / "out")
    assert (out / "chat_template.jinja").read_text() == tiny.TEMPLATE
    assert json.loads((out / "config.json").read_text())["rope_parameters"]["rope_theta"] == 5e4
    assert open_model(REPO, newest(tmp_path / "run") / "peft")[0].files.commit == commit


def test_another_revision_is_judged_by_its_content_before_its_weights_come(
    zoo, tmp_path, hub, model
):
    hub.commit(model)
    config = begin(zoo, tmp_path, REPO)
    (model / "README.md").write_text("A better card.")
    hub.commit(model, ref="card")
    change_everything(model)
    changed = hub.commit(model, ref="v2")
    message = r"rope_theta was 50000.0, and is now 7.0\n.*chat_template.jinja has changed"
    with pytest.raises(UserError, match=message):
        run(config | {"model_id_or_path": f"{REPO}@v2"})
    with pytest.raises(UserError, match=message):
        open_model(f"{REPO}@v2", tmp_path / "run")
    assert not any(f"{changed}/model.safetensors" in path for path in hub.requests)
    assert metric(run(config | {"model_id_or_path": f"{REPO}@card"}), "step") == [1, 2, 3]


def test_another_trainers_adapter_gets_the_revision_that_it_names(tmp_path, hub, model):
    import peft

    commit = hub.commit(model, ref="v1")
    adapted = peft.get_peft_model(tiny.load_hf(model), peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "lora")
    edit(tmp_path / "lora/adapter_config.json", base_model_name_or_path=REPO, revision="v1")
    hub.commit(model)
    assert open_model(None, tmp_path / "lora")[0].files.commit == commit


def test_a_template_from_another_hub_model_is_kept(zoo, tmp_path, hub, model):
    hub.commit(model)
    config = begin(zoo, tmp_path, zoo.hf(), chat_template=REPO)
    change_everything(model)
    hub.commit(model)
    assert open_model(None, run(config))[1].info.chat_template == tiny.TEMPLATE


def test_an_edited_template_file_is_refused_though_the_tokens_are_the_same(zoo, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text(tiny.TEMPLATE)
    config = begin(zoo, tmp_path, zoo.hf(), chat_template=str(template))
    template.write_text("{% if tools %}Tools.{% endif %}" + tiny.TEMPLATE)
    with pytest.raises(UserError, match="chat_template was"):
        run(config)


@pytest.mark.parametrize(
    "family, backbone, key, value",
    [
        ("mixtral", "native", "num_experts_per_tok", 1),
        ("gemma2", "native", "final_logit_softcapping", 9.0),
        ("llama3", "native", "rope_parameters.low_freq_factor", 2.0),
        ("llama", "transformers", "rms_norm_eps", 0.1),
    ],
)
@pytest.mark.quick_every(4)
def test_a_change_of_arithmetic_is_named_and_a_harmless_edit_is_none(
    zoo, tmp_path, family, backbone, key, value
):
    model = shutil.copytree(zoo.hf(family), tmp_path / "model")
    config = begin(zoo, tmp_path, model, backbone=backbone)
    original = json.loads((model / "config.json").read_text())
    section, _, name = key.rpartition(".")
    change = {section: original[section] | {name: value}} if section else {name: value}
    edit(model / "config.json", **change, transformers_version="9.0", use_cache=False)
    assert_all_refuse(config, tmp_path, rf":\n[^\n]*: {key} was \S+, and is now {value}\nUndo")

    rope = original.pop("rope_parameters")
    older_spelling = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    del original["attention_dropout"]  # which leaves it to its default
    (model / "config.json").write_text(json.dumps(original | older_spelling))
    edit(model / "config.json", transformers_version="9.0", use_cache=False)
    edit(model / "tokenizer.json")
    edit(model / "tokenizer_config.json", transformers_version="9.0")
    edit(model / "generation_config.json", do_sample=True)
    (model / "tokenizer.json.bak").touch()
    exported(run(config), tmp_path / "out")


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("chat_template.jinja", OTHER_TEMPLATE, "chat_template.jinja has changed"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "tokenizer.json has changed"),
        ("tokenizer_config.json", {"unk_token": "a"}, "unk_token in tokenizer_config.json has"),
        ("special_tokens_map.json", "{}", "special_tokens_map.json is new"),
    ],
)
def test_an_edited_tokenizer_is_named(zoo, tmp_path, model, name, change, message):
    config = begin(zoo, tmp_path, model)
    if isinstance(change, dict):
        edit(model / name, **change)
    else:
        (model / name).write_text(change)
    assert_all_refuse(config, tmp_path, message)
    merge_files(str(model), tmp_path / "run", tmp_path / "alone.safetensors", None)


def test_a_template_that_the_run_replaced_may_be_edited(zoo, tmp_path, model):
    config = begin(zoo, tmp_path, model, chat_template=OTHER_TEMPLATE)
    (model / "chat_template.jinja").write_text("{{ 'Other. ' }}" + tiny.TEMPLATE)
    out = exported(run(config), tmp_path / "out")
    assert (out / "chat_template.jinja").read_text() == OTHER_TEMPLATE


def test_an_edit_during_the_run_reaches_no_checkpoint(zoo, tmp_path, model, before_step, capsys):
    before_step(2, lambda: (model / "chat_template.jinja").write_text(OTHER_TEMPLATE))
    config = zoo.config(tmp_path / "run", model, no_eval=True)
    checkpoint = newest(run(config))
    assert [path.name for path in checkpoint.iterdir()] == ["state"]
    assert "chat_template.jinja has changed" in capsys.readouterr().err
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE)
    run(config)
    assert (checkpoint / "peft/chat_template.jinja").read_text() == tiny.TEMPLATE


@pytest.mark.parametrize("trained_on", ["hf", "mistral"])
def test_of_two_formats_the_trained_one_is_opened_again(zoo, tmp_path, hub, trained_on):
    mistral, hf = zoo.mistral()
    both = shutil.copytree(hf, tmp_path / "both")
    shutil.copytree(mistral, both, dirs_exist_ok=True)
    hub.commit(both)
    # Left to themselves, a hub id and a folder choose differently.
    first, second = (REPO, str(both)) if trained_on == "hf" else (str(both), REPO)
    config = begin(zoo, tmp_path, first, seq_len=64)
    assert open_model(second, tmp_path / "run")[0].files.format == trained_on
    run(config | {"model_id_or_path": second})

    unused = "tokenizer.model.v3" if trained_on == "hf" else "chat_template.jinja"
    (both / unused).write_text("Edited.")
    assert open_model(str(both), tmp_path / "run")[0].files.format == trained_on


def test_a_run_folder_says_which_step_it_gives(zoo, tmp_path, capsys):
    config = begin(zoo, tmp_path, zoo.hf(), ckpt_freq=1, eval_freq=1, no_eval=False)

    def said(path):
        capsys.readouterr()
        find(path)
        captured = capsys.readouterr()
        assert captured.out == ""  # it may be piped, for generate's answers
        return captured.err

    assert "unfinished: this is step 1 of 3" in said(tmp_path / "run")
    paths = format.checkpoints(run(config))

    assert said(tmp_path / "run") == f"Using step 3, the run's newest checkpoint: {paths[3]}\n"
    assert said(paths[3]) == ""


def test_a_plan_is_corrected_if_the_config_misstates_the_dtype(zoo, tmp_path, hub, capsys):
    model = shutil.copytree(zoo.hf(dtype=torch.float32), tmp_path / "model")
    for stated, is_corrected in (("float32", False), ("bfloat16", True)):
        edit(model / "config.json", dtype=stated)
        hub.commit(model)
        run(zoo.config(tmp_path / stated, REPO, max_steps=1, no_eval=True, no_ckpt=True))
        assert ("as they are stored" in capsys.readouterr().out) == is_corrected
