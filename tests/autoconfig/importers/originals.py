"""A small config of each trainer, and short ways to convert one."""

from pathlib import Path

import yaml

from finetune.config.parsing import load_config
from utils import init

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


def write_original(original):
    Path("theirs.yaml").write_text(yaml.safe_dump(original))
    return "theirs.yaml"


def convert(original, *flags):
    return init.main(["--from", write_original(original), *map(str, flags)])


def converted(original, *flags):
    assert convert(original, *flags) == 0, OUT.read_text()
    return load_config(OUT)


def changed(original, section, **keys):
    return original | {section: original[section] | keys}


def axolotl_data(**entry):
    return AXOLOTL | {"datasets": [{"path": "owner/set", "type": "chat_template"} | entry]}
