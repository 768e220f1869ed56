"""`init --from`, on configs written for these tests."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml

from finetune import api
from finetune.autoconfig.importers.trl import _WITHOUT_A_DEFAULT
from finetune.config.parsing import load_config
from finetune.config.sections import LoraConfig
from finetune.errors import UserError
from tests.autoconfig.importers.originals import (
    AXOLOTL,
    FACTORY,
    OUT,
    TORCHTUNE,
    TRL,
    axolotl_data,
    changed,
    convert,
    converted,
    write_original,
)
from tests.support import tiny
from tests.support.launch import metric, newest, run
from tests.support.pairs import pairs
from utils import plan

pytestmark = pytest.mark.usefixtures("originals_folder")

ALL = pytest.mark.parametrize(
    "original", [AXOLOTL, TRL, FACTORY, TORCHTUNE], ids=["axolotl", "trl", "factory", "torchtune"]
)
AUX = "router_aux_loss_coef"
EVERY_LAYER = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")


def value_of(config, key):
    for name in key.split("."):
        config = getattr(config, name)
    return config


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
        (AXOLOTL | {"max_steps": 9000, "num_epochs": 900}, {"optim.warmup_steps": 100}),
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
        (TRL | {"use_peft": False}, {AUX: None}),
        (TRL | {"use_peft": False, AUX: 0.02}, {AUX: 0.02}),
        (TRL | {"use_peft": False, AUX: 0}, {AUX: 0}),
        (TRL | {AUX: 0}, {AUX: None}),
        (AXOLOTL | {"adapter": None}, {AUX: 0}),
        (AXOLOTL | {"adapter": None, "model_config": {"output_router_logits": True}}, {AUX: None}),
        (
            AXOLOTL | {"adapter": None, "model_config": {"output_router_logits": True, AUX: 0.02}},
            {AUX: 0.02},
        ),
        (FACTORY | {"finetuning_type": "full"}, {AUX: 0}),
        (FACTORY | {"finetuning_type": "full", "moe_aux_loss_coef": "2e-2"}, {AUX: 0.02}),
        (TORCHTUNE | {"model": {"_component_": "torchtune.models.a.a"}}, {AUX: 0}),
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
        (AXOLOTL | {"optimizer": "lion_8bit"}, "optimizer"),
        (AXOLOTL | {"shuffle_merged_datasets": False}, "shuffle_merged_datasets"),
        (AXOLOTL | {"plugins": ["my.Plugin"]}, "plugins"),
        (AXOLOTL | {"lora_modules_to_save": ["lm_head"]}, "lora_modules_to_save"),
        (AXOLOTL | {"lora_target_modules": r".*layers\.[0-3]\..*"}, "lora_target_modules"),
        (axolotl_data(type="my.transform"), "datasets[0].type"),
        (axolotl_data(roles_to_train=["user"]), "datasets[0].roles_to_train"),
        (axolotl_data(roles={"user": ["asker"]}), "datasets[0].roles.user"),
        (axolotl_data(path="chats.jsonl", split="train[:9]"), "datasets[0].split"),
        (axolotl_data(type={"new_option": 1}), "datasets[0].type.new_option"),
        (axolotl_data(new_option=False), "datasets[0].new_option"),
        (TRL | {"lr_scheduler_type": "polynomial"}, "lr_scheduler_type"),
        (TRL | {"assistant_only_loss": None, "beta": 0.2}, "loss_type"),
        (TRL | {"dataset_name": "a/b", "num_train_epochs": 0.5}, "num_train_epochs"),
        (TRL | {"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        (TRL | {AUX: 0.02}, AUX),
        (FACTORY | {"moe_aux_loss_coef": 0.02}, "moe_aux_loss_coef"),
        (
            AXOLOTL | {"model_config": {"output_router_logits": True}},
            "model_config.output_router_logits",
        ),
        (FACTORY | {"stage": "kto"}, "stage"),
        (FACTORY | {"max_samples": 39}, "max_samples"),
        (FACTORY | {"dataset_dir": "elsewhere"}, "dataset"),
        (FACTORY | {"dataset": "remote,alpaca"}, "dataset"),
        (FACTORY | {"adapter_name_or_path": "elsewhere"}, "adapter_name_or_path"),
        (FACTORY | {"dataset": "films"}, "dataset_info.json.films.columns.videos"),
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
        ({"model": "a/b", "peft_config": {"name": "lora"}}, [], "LLaMA-Factory's v1 layout"),
        (axolotl_data(type={"format": "{0.x}"}), [], r"type.format should be text with no fields"),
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
    monkeypatch.setattr(
        "finetune.data.sources.source.fetch_dataset", lambda *_: pytest.fail("fetched")
    )
    converted = api.convert(write_original(TRL), data={"instruct_data": "owner/rows"})
    assert load_config(converted.path).data.instruct_data == "owner/rows"


@pytest.mark.parametrize(
    "more, warm_up",
    [
        ({"max_steps": 900, "num_epochs": 6}, 20),  # 40 records x 6 epochs / 6 are 40 steps
        ({"max_steps": 10, "num_epochs": 6}, 5),
        ({"max_steps": 10, "num_epochs": 6, "rl": "dpo"}, 20),
        ({"num_epochs": 12}, 40),  # and not half of 12 epochs of 7 steps
    ],
)
def test_axolotls_warm_up_is_a_share_of_its_epochs_steps(more, warm_up):
    assert converted(AXOLOTL | {"warmup_ratio": 0.5} | more).optim.warmup_steps == warm_up


@pytest.mark.parametrize(
    "original, devices, key, is_listed",
    [
        (axolotl_data() | {"max_steps": 90}, 1, "warmup_ratio", True),
        (AXOLOTL | {"max_steps": 90}, 1, "warmup_ratio", False),
        (AXOLOTL, 2, "average_tokens_across_devices", True),
        (AXOLOTL, 1, "average_tokens_across_devices", False),
        (axolotl_data(type={"field_instruction": "ask"}), 1, "datasets[0].path", True),
        (AXOLOTL | {"rl": "orpo"}, 1, "micro_batch_size", True),
        (AXOLOTL | {"rl": "orpo", "micro_batch_size": 1}, 1, "micro_batch_size", False),
        (TORCHTUNE, 1, "tokenizer._component_", True),
    ],
)
def test_a_difference_is_listed_where_it_applies(original, devices, key, is_listed):
    result = api.convert(write_original(original), devices=devices)
    assert (key in result.differences, result.unsupported) == (is_listed, {})


@pytest.mark.parametrize(
    "entry, sources",
    [
        ({"path": "owner/set"}, [{"dataset": "owner/set", "split": "test"}]),
        ({"path": "owner/set", "split": "dev"}, [{"dataset": "owner/set", "split": "dev"}]),
        ({"path": "splits"}, ["splits/test.jsonl"]),
        ({"path": "chats.jsonl"}, ["chats.jsonl"]),
    ],
)
def test_axolotl_evaluates_on_the_test_split_or_on_one_file(entry, sources):
    Path("splits").mkdir()
    for name in ("train", "test"):
        tiny.write_jsonl(Path(f"splits/{name}.jsonl"), tiny.chats(2))
    config = converted(AXOLOTL | {"test_datasets": [entry | {"type": "chat_template"}]})
    assert config.data.eval_instruct_data == sources


ON_THE_HUB = {"model_name_or_path": "owner/model", "dataset_name": "owner/set"}


@pytest.mark.parametrize(
    "file, more, kind",
    [
        ("theirs.yaml", {}, None),
        ("sft_then_dpo.yaml", {"output_dir": "sft"}, None),
        ("kto.yaml", {"beta": 0.2, "output_dir": "dpo"}, None),
        ("sft.yaml", {"beta": 0.2}, None),
        ("theirs.yaml", {"dataset_name": "pairs.jsonl"}, None),
        ("theirs.yaml", {"dataset_name": "chats.jsonl", "output_dir": "dpo"}, "sft"),
        ("dpo.yaml", {"packing": False}, "sft"),
        ("theirs.yaml", {"precompute_ref_log_probs": True}, "dpo"),
        ("dpo/lora.yaml", {"output_dir": "from-sft"}, "dpo"),
        ("theirs.yaml", {"beta": 0.2, "output_dir": "runs/orpo_2/"}, "orpo"),
    ],
)
def test_trls_trainer_is_shown_by_keys_data_or_a_name_or_else_asked_for(file, more, kind):
    tiny.write_jsonl(Path("pairs.jsonl"), pairs(2))
    Path("dpo").mkdir()
    Path(file).write_text(yaml.safe_dump(ON_THE_HUB | more))
    result = api.convert(file)
    assert list(result.unsupported) == ([] if kind else ["loss_type"])
    if kind:
        config = load_config(result.path)
        assert (config.objective.kind, config.optim.lr) == (kind, 2e-5 if kind == "sft" else 1e-6)


def test_a_flag_names_trls_trainer_and_brings_its_defaults():
    assert converted(ON_THE_HUB, "--objective.kind", "dpo").optim.lr == 1e-6


@pytest.mark.parametrize(
    "original, flags, covers_the_prompt",
    [
        (ON_THE_HUB, ["--objective.kind", "orpo"], True),
        (AXOLOTL | {"rl": "orpo"}, [], True),
        (FACTORY | {"stage": "dpo", "pref_loss": "orpo", "train_on_prompt": True}, [], False),
    ],
)
def test_orpos_supervised_term_covers_the_prompt_as_it_did(original, flags, covers_the_prompt):
    assert converted(original, *flags).data.train_on_prompts is covers_the_prompt


def test_named_parameters_are_adapted_beside_pefts_default_modules():
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    Path("model").mkdir()
    original = TRL | {"model_name_or_path": "model", "lora_target_parameters": ["experts.down"]}
    for model_type in ("mixtral", "llama4", *_WITHOUT_A_DEFAULT):
        Path("model/config.json").write_text(json.dumps({"model_type": model_type}))
        OUT.unlink(missing_ok=True)
        theirs = LoraConfig(targets=[*defaults.get(model_type, []), "experts.down"])
        assert converted(original).lora.projections == theirs.projections


@pytest.mark.parametrize(
    "original, key", [(FACTORY, "adapter_name_or_path"), (AXOLOTL, "lora_model_dir")]
)
def test_a_starting_adapter_keeps_its_own_shape(original, key, zoo):
    import peft

    theirs = peft.LoraConfig(
        r=3, lora_alpha=5, lora_dropout=0.2, use_rslora=True, target_modules=["k_proj", "up_proj"]
    )
    peft.get_peft_model(tiny.load_hf(zoo.hf()), theirs).save_pretrained("adapter")
    converted(original | {key: "adapter"}, "--model", zoo.hf(), "--max_steps", 1)
    trained = run(yaml.safe_load(OUT.read_text()))
    ours = peft.LoraConfig.from_pretrained(newest(trained) / "peft")
    assert (ours.r, ours.lora_dropout) == (3, 0.2)
    assert {name.rpartition(".")[2] for name in ours.target_modules} == {"k_proj", "up_proj"}
    assert load_config(OUT).lora.args.scaling == pytest.approx(5 / math.sqrt(3))


EVALUATED = FACTORY | {"val_size": 0.1, "eval_strategy": "steps", "eval_steps": 2}
STOPS_EARLY = EVALUATED | {"early_stopping_steps": 2}
GENERATING = {"predict_with_generate": True}
BEST = "metric_for_best_model"


@pytest.mark.parametrize(
    "original, metrics, differences, unsupported",
    [
        (EVALUATED, [], [], []),
        (EVALUATED | GENERATING, ["rouge_l", "f1"], ["predict_with_generate"], []),
        (EVALUATED | GENERATING | {BEST: "eval_rouge-1"}, ["f1", "rouge_l"], [BEST], []),
        (FACTORY | GENERATING | {BEST: "eval_rouge-1"}, [], [], []),
        (EVALUATED | {BEST: "rouge-l", "greater_is_better": False}, [], [BEST], []),
        (EVALUATED | {"load_best_model_at_end": True}, [], ["load_best_model_at_end", BEST], []),
        (STOPS_EARLY, [], [BEST], []),
        (STOPS_EARLY | {BEST: "eval_accuracy"}, [], [], [BEST]),
        (
            AXOLOTL | {"val_set_size": 0.1, "do_causal_lm_eval": True},
            ["chrf"],
            ["eval_causal_lm_metrics"],
            [],
        ),
    ],
)
def test_the_metric_for_the_best_step_is_kept_or_listed(
    original, metrics, differences, unsupported
):
    result = api.convert(write_original(original))
    assert yaml.safe_load(OUT.read_text()).get("metrics", []) == metrics
    assert (set(result.differences), list(result.unsupported)) == (set(differences), unsupported)


@pytest.mark.parametrize(
    "original, kind",
    [
        (AXOLOTL | {"rl": "dpo", "lora_model_dir": "adapter"}, "dpo"),
        (axolotl_data(type="chat_template.argilla") | {"rl": "orpo"}, "orpo"),
        (changed(TORCHTUNE, "model", lora_dropout=0.1), "dpo"),
    ],
    ids=["initial adapter", "dataset type", "dropout"],
)
def test_the_objectives_flag_converts_alike_in_any_case(original, kind):
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"target_modules": ["q_proj"]}))
    results = []
    for typed in (kind, kind.upper()):
        OUT.unlink(missing_ok=True)
        status = convert(original, "--objective.kind", typed)
        results.append((status, OUT.read_text().replace(f"kind: {typed}", "kind:")))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "quantize_base, reason", [(True, "your --quantize takes its place"), (False, "turned off")]
)
def test_torchtunes_quantize_base_is_listed_with_why_it_has_no_effect(quantize_base, reason):
    converted(changed(TORCHTUNE, "model", quantize_base=quantize_base), "--quantize", "int8")
    (line,) = [line for line in OUT.read_text().splitlines() if "quantize_base" in line]
    assert reason in line
