"""`init --from`, on configs written for these tests."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml

from finetune import api
from finetune.config.parsing import load_config
from finetune.errors import UserError
from tests.support import tiny
from tests.support.launch import metric, run
from utils import init, plan

OUT = Path("config.yaml")
AXOLOTL = {
    "base_model": "owner/model",
    "datasets": [{"path": "chats.jsonl", "type": "chat_template"}],
    "adapter": "lora",
    "lora_r": 4,
    "lora_alpha": 12,
    "lora_target_linear": True,
    "learning_rate": "2e-4",
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 3,
}
TRL = {
    "model_name_or_path": "owner/model",
    "dataset_name": "chats.jsonl",
    "use_peft": True,
    "assistant_only_loss": True,
}
FACTORY = {"model_name_or_path": "owner/model", "stage": "sft", "dataset": "chats"}
TORCHTUNE = {
    "output_dir": "tuned",
    "model": {
        "_component_": "torchtune.models.llama3.lora_llama3_8b",
        "lora_attn_modules": ["q_proj", "output_proj"],
    },
    "checkpointer": {"checkpoint_dir": "owner/model", "output_dir": "${output_dir}"},
    "dataset": {
        "_component_": "torchtune.datasets.chat_dataset",
        "source": "json",
        "data_files": "chats.jsonl",
        "conversation_column": "messages",
    },
    "optimizer": {"_component_": "torch.optim.AdamW"},
    "batch_size": 5,
    "epochs": 2,
}
ALL = pytest.mark.parametrize(
    "original", [AXOLOTL, TRL, FACTORY, TORCHTUNE], ids=["axolotl", "trl", "factory", "torchtune"]
)
EVERY_LAYER = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(Path("chats.jsonl"), tiny.chats(40))
    index = {
        "chats": {"file_name": "../chats.jsonl", "formatting": "sharegpt"},
        "remote": {"hf_hub_url": "owner/set", "subset": "en", "columns": {"prompt": "problem"}},
        "pictures": {"file_name": "../chats.jsonl", "columns": {"images": "images"}},
    }
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(index))


def write_original(original):
    Path("theirs.yaml").write_text(yaml.safe_dump(original))
    return "theirs.yaml"


def convert(original, *flags):
    return init.main(["--from", write_original(original), *map(str, flags)])


def converted(original, *flags):
    assert convert(original, *flags) == 0, OUT.read_text()
    return load_config(OUT)


def value_of(config, key):
    for name in key.split("."):
        config = getattr(config, name)
    return config


def changed(original, section, **keys):
    return original | {section: original[section] | keys}


def axolotl_data(**entry):
    return AXOLOTL | {"datasets": [{"path": "owner/set", "type": "chat_template"} | entry]}


@pytest.mark.parametrize(
    "original, expected",
    [
        (
            AXOLOTL,
            {"seq_len": 512, "data.too_long": "skip", "num_epochs": 1, "optim.schedule": "cosine"}
            | {"lora.dropout": 0, "lora.projections": EVERY_LAYER, "optim.lr": 2e-4, "seed": 42},
        ),
        (
            FACTORY,
            {"seq_len": 2048, "records_per_step": 8, "num_epochs": 3, "optim.lr": 5e-5}
            | {"lora.rank": 8, "lora.alpha": 16, "optim.schedule": "linear", "max_norm": 1},
        ),
        (FACTORY | {"lora_rank": 5}, {"lora.alpha": 10, "lora.projections": EVERY_LAYER}),
        (
            TORCHTUNE,
            {"max_norm": math.inf, "optim.schedule": "constant", "optim.warmup_steps": 0}
            | {"optim.weight_decay": 0.01, "optim.beta2": 0.999, "lora.projections": ("wq", "wo")}
            | {"lora.rank": 8, "lora.alpha": 16, "data.too_long": "stop", "run_dir": "tuned"},
        ),
        (AXOLOTL | {"max_steps": 90, "warmup_ratio": 0.05}, {"optim.warmup_steps": 4}),
        (AXOLOTL | {"max_steps": 9000}, {"optim.warmup_steps": 100, "num_epochs": None}),
        (AXOLOTL | {"warmup_steps": 1}, {"optim.warmup_steps": 2}),
        (AXOLOTL | {"max_grad_norm": 0}, {"max_norm": math.inf}),
        (
            AXOLOTL | {"val_set_size": 4, "evals_per_epoch": 2, "early_stopping_patience": 3},
            {"data.eval_fraction": 0.1, "eval_freq": 3, "early_stopping": 3},
        ),
        (
            AXOLOTL | {"sample_packing": True},
            {"records_per_step": None, "batch_size": 2, "num_microbatches": 3},
        ),
        (
            AXOLOTL | {"load_in_4bit": True, "lora_modules_to_save": ["lm_head", "embed_tokens"]},
            {"quantize": "nf4", "lora.train_embeddings": True},
        ),
        (
            AXOLOTL
            | {"lora_target_linear": False}
            | {"lora_target_modules": r"model.layers.\d+.(self_attn.(k|o)|mlp.up)_proj"},
            {"lora.projections": ("wk", "wo", "w3")},
        ),
        (
            AXOLOTL | {"rl": "simpo", "rl_beta": 2, "lora_dropout": 0.1},
            {"objective.beta": 2, "objective.sft_weight": 1, "lora.dropout": 0},
        ),
        (
            axolotl_data(name="en", split="train[:5%]", revision="v1", field_messages="dialog"),
            {
                "data.instruct_data": [
                    {"dataset": "owner/set", "config": "en", "split": "train[:5%]"}
                    | {"revision": "v1"}
                ],
                "data.columns": {"messages": "dialog"},
            },
        ),
        (
            axolotl_data(data_files=["a.jsonl"]),
            {"data.instruct_data": ["hf://datasets/owner/set/a.jsonl"]},
        ),
        (TRL | {"num_train_epochs": 1.5, "save_steps": 0.5}, {"max_steps": 8, "ckpt_freq": 4}),
        (TRL | {"lr_scheduler_type": "constant", "warmup_steps": 9}, {"optim.warmup_steps": 0}),
        (TRL | {"warmup_ratio": 0.2, "warmup_steps": 0}, {"optim.warmup_steps": 0.2}),
        (
            TRL
            | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}},
            {"optim.schedule": "cosine", "optim.min_lr_ratio": 0.5},
        ),
        (TRL | {"lora_target_modules": ["self_attn.q_proj"]}, {"backbone": "transformers"}),
        (TRL | {"lora_target_modules": ["q_proj"]}, {"backbone": "auto"}),
        (TRL | {"use_peft": False, "lora_r": 4}, {"lora.enable": False}),
        (TRL | {"model_revision": "v2"}, {"model_id_or_path": "owner/model@v2"}),
        (
            FACTORY | {"dataset": "remote", "max_samples": 70},
            {
                "data.instruct_data": [
                    {"dataset": "owner/set", "config": "en", "split": "train[:70]"}
                ],
                "data.columns": {"prompt": "problem"},
            },
        ),
        (FACTORY | {"max_samples": 40}, {"data.instruct_data": ["data/../chats.jsonl"]}),
        (
            FACTORY | {"stage": "dpo", "pref_loss": "orpo", "pref_ftx": 0.5},
            {"objective.kind": "orpo", "objective.sft_weight": 1.5},
        ),
        (TORCHTUNE | {"max_steps_per_epoch": 100}, {"max_steps": 16}),
        (
            changed(TORCHTUNE, "optimizer", lr="${rate}", betas=[0.8, 0.9]) | {"rate": "3e-4"},
            {"optim.lr": 3e-4, "optim.beta1": 0.8, "optim.beta2": 0.9},
        ),
        (
            changed(TORCHTUNE, "model", _component_="torchtune.models.a.qlora_a", use_dora=True),
            {"quantize": "nf4", "lora.dora": True},
        ),
    ],
)
def test_keys_and_defaults_keep_their_meaning(original, expected):
    config = converted(original)
    assert {key: value_of(config, key) for key in expected} == expected


@pytest.mark.parametrize("name, more", [("SFTConfig", {}), ("DPOConfig", {"loss_type": "sigmoid"})])
def test_a_key_that_is_left_out_has_trls_own_default(name, more):
    import trl

    theirs = getattr(trl, name)(use_cpu=True)
    model = trl.ModelConfig()
    keys = {key: value for key, value in TRL.items() if not more or key != "assistant_only_loss"}
    config = converted(keys | more)
    expected = {
        "seq_len": theirs.max_length,
        "records_per_step": theirs.per_device_train_batch_size,
        "num_epochs": theirs.num_train_epochs,
        "max_norm": theirs.max_grad_norm,
        "seed": theirs.seed,
        "optim.lr": theirs.learning_rate,
        "optim.weight_decay": theirs.weight_decay,
        "optim.beta1": theirs.adam_beta1,
        "optim.beta2": theirs.adam_beta2,
        "optim.epsilon": theirs.adam_epsilon,
        "optim.schedule": theirs.lr_scheduler_type.value,
        "optim.warmup_steps": theirs.warmup_steps,
        "lora.rank": model.lora_r,
        "lora.alpha": model.lora_alpha,
        "lora.dropout": 0 if more else model.lora_dropout,
        "lora.projections": ("wq", "wv"),
    }
    assert {key: value_of(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    "original, records",
    [
        (AXOLOTL, 24),
        (AXOLOTL | {"context_parallel_size": 2}, 12),
        (TRL | {"gradient_accumulation_steps": 2}, 64),
        (FACTORY, 32),
        (TORCHTUNE | {"gradient_accumulation_steps": 3}, 60),
    ],
)
def test_the_effective_batch_counts_the_devices(original, records):
    assert converted(original, "--devices", 4).records_per_step == records


@pytest.mark.parametrize(
    "original, key",
    [
        (AXOLOTL | {"train_on_inputs": True}, "train_on_inputs"),
        (AXOLOTL | {"optimizer": "lion_8bit"}, "optimizer"),
        (AXOLOTL | {"shuffle_merged_datasets": False}, "shuffle_merged_datasets"),
        (AXOLOTL | {"plugins": ["my.Plugin"]}, "plugins"),
        (AXOLOTL | {"lora_modules_to_save": ["lm_head"]}, "lora_modules_to_save"),
        (AXOLOTL | {"lora_target_modules": r".*layers\.[0-3]\..*"}, "lora_target_modules"),
        (axolotl_data(type="my.transform"), "datasets[0].type"),
        (axolotl_data(roles_to_train=["user"]), "datasets[0].roles_to_train"),
        (axolotl_data(roles={"user": ["asker"]}), "datasets[0].roles.user"),
        (axolotl_data(path="chats.jsonl", split="train[:9]"), "datasets[0].split"),
        (axolotl_data(new_option=False), "datasets[0].new_option"),
        (TRL | {"assistant_only_loss": None}, "assistant_only_loss"),
        (TRL | {"assistant_only_loss": None, "dataset_name": "a/b"}, "assistant_only_loss"),
        (TRL | {"lr_scheduler_type": "polynomial"}, "lr_scheduler_type"),
        (TRL | {"assistant_only_loss": None, "beta": 0.2}, "loss_type"),
        (TRL | {"dataset_name": "a/b", "num_train_epochs": 0.5}, "num_train_epochs"),
        (TRL | {"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        (FACTORY | {"stage": "kto"}, "stage"),
        (FACTORY | {"max_samples": 39}, "max_samples"),
        (FACTORY | {"dataset_dir": "elsewhere"}, "dataset"),
        (FACTORY | {"dataset": "chats,remote"}, "dataset"),
        (FACTORY | {"dataset": "pictures"}, "dataset_info.json.pictures.columns.images"),
        (TORCHTUNE | {"dataset": {"_component_": "a.alpaca_dataset"}}, "dataset.train_on_input"),
        (TORCHTUNE | {"output_dir": "${eval:'open(1)'}"}, "output_dir"),
        (changed(TORCHTUNE, "model", _component_="os.lora_system"), "model._component_"),
        (changed(TORCHTUNE, "optimizer", momentum=0.9), "optimizer.momentum"),
    ],
)
def test_what_is_unsupported_is_named_and_stops_the_run(original, key, capsys):
    assert convert(original) == 3
    assert f"UNSUPPORTED: {key}: " in capsys.readouterr().err
    assert list(yaml.safe_load(OUT.read_text())["unsupported"]) == [key]
    with pytest.raises(UserError, match="`unsupported` lists"):
        load_config(OUT)
    OUT.write_text(re.sub(r"(?m)^unsupported:\n(  .*\n)+", "", OUT.read_text()))
    load_config(OUT)


def test_flags_are_kept_and_settle_what_they_replace():
    original = FACTORY | {"lr_scheduler_type": "polynomial", "warmup_steps": 3, "dataset": "remote"}
    flags = ["--optim.schedule", "onecycle", "--model", "mine", "--data.columns.completion", "end"]
    config = converted(original, *flags)
    assert (config.optim.schedule, config.model_id_or_path) == ("onecycle", "mine")
    assert config.data.columns == {"prompt": "problem", "completion": "end"}


def test_a_difference_is_warned_of_and_heads_the_config(capsys):
    converted(AXOLOTL | {"optimizer": "adamw_bnb_8bit"})
    assert "Differs: optimizer: " in capsys.readouterr().err
    assert "# - optimizer: " in OUT.read_text().partition("model_id_or_path")[0]


def test_the_originals_output_is_left_alone():
    assert converted(TRL | {"output_dir": "data"}).run_dir == f"{Path.cwd()}/data-shardtune"


def leaves(value, name=""):
    if isinstance(value, dict):
        return [leaf for key, own in value.items() for leaf in leaves(own, f"{name}.{key}")]
    if isinstance(value, list) and isinstance(value[0], dict):
        return [leaf for at, own in enumerate(value) for leaf in leaves(own, f"{name}[{at}]")]
    return [name.removeprefix(".")]


@ALL
def test_every_key_is_named(original):
    original = original | {"tf32": True, "unset": None, "new": {"deep": {"off": False}}}
    convert(original)
    assert set(leaves(original)) <= set(re.findall(r"[\w.\[\]]+", OUT.read_text()))


@ALL
def test_secrets_reach_no_file_or_log(original, capsys):
    secrets = {
        "hub_token": "hunter2",
        "hf_hub_token": "hunter2",
        "env": {"HF_TOKEN": "hunter2"},
        "unheard_of": "hunter2",
        "wandb_api_key:hunter2": None,
        "output_dir": "out/${hub_token}" if original is TORCHTUNE else "out",
        "mlflow_tracking_uri": "http://me:hunter2@127.0.0.1/",
        "mlflow_experiment_name": "mine",
    }
    if original is AXOLOTL:
        original = axolotl_data(path="https://me:hunter2@127.0.0.1/a.jsonl?signature=hunter2")
    convert(original | secrets, "--wandb.key", "hunter2")
    assert "hub_token" in OUT.read_text()
    assert "hunter2" not in OUT.read_text() + "".join(capsys.readouterr())


def test_a_keys_name_stays_in_its_comment():
    config = converted(TRL | {"logging_x\nseq_len: 7\u2028batch_size: 7": 1})
    assert (config.seq_len, config.batch_size) == (1024, 1)


@pytest.mark.parametrize(
    "original, flags, message",
    [
        (["a"], [], "theirs.yaml: this is no training config"),
        ({"model_id_or_path": "m"}, [], "needs no conversion"),
        (AXOLOTL | {"micro_batch_size": "two"}, [], "micro_batch_size should be a number"),
        (AXOLOTL | {"datasets": [{}]}, [], r"datasets\[0\].path is missing"),
        (AXOLOTL | {"tensor_parallel_size": 2}, ["--devices", 3], "multiple of tensor_parallel"),
        (TRL | {"lora_dropout": 2}, [], "once converted: lora.dropout should be at most"),
        (TRL, ["--optim.lrr", 1], "--optim.lrr: "),
        (TRL, ["--memory", 8], "takes no --general_data or --memory"),
        (TRL, ["--out", "chats.jsonl"], "already exists"),
        (TORCHTUNE | {"output_dir": "${output_dir}/a"}, [], "refers to itself"),
        (TORCHTUNE | {"output_dir": "${nothing}"}, [], "refers to nothing, which is not set"),
    ],
)
def test_a_mistake_is_one_message_and_no_file(original, flags, message):
    with pytest.raises(UserError, match=message):
        convert(original, *flags)
    assert not OUT.exists()


@ALL
def test_a_converted_config_passes_plan(original, zoo):
    converted(original, "--model", zoo.hf())
    assert plan.main([str(OUT), "--memory", "16"]) == 0


def test_a_converted_config_trains_on_the_originals_columns(zoo):
    rows = [{"ask": f"green {number}", "tell": "stone"} for number in range(12)]
    dataset = {
        "_component_": "torchtune.datasets.instruct_dataset",
        "source": "json",
        "data_files": tiny.write_jsonl(Path("rows.jsonl"), rows),
        "column_map": {"input": "ask", "output": "tell"},
    }
    converted(TORCHTUNE | {"dataset": dataset, "batch_size": 6}, "--model", zoo.hf())
    assert metric(run(yaml.safe_load(OUT.read_text())), "lr") == [1e-3] * 4


def test_a_data_set_that_a_flag_names_is_not_fetched(monkeypatch):
    monkeypatch.setattr("finetune.data.sources.fetch_dataset", lambda *_: pytest.fail("fetched"))
    converted = api.convert(write_original(TRL), data={"instruct_data": "owner/rows"})
    assert load_config(converted.path).data.instruct_data == "owner/rows"
