"""What a converted config trains: against TRL's own labels, and the other trainers' rules."""

import json
from pathlib import Path

import datasets
import pytest
import trl

from finetune import api
from finetune.data.dataset import Dataset
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from tests.autoconfig.importers.originals import (
    AXOLOTL,
    FACTORY,
    TORCHTUNE,
    TRL,
    converted,
    write_original,
)
from tests.support import tiny
from tests.support.records import ids_and_masks

pytestmark = pytest.mark.usefixtures("originals_folder")

ROWS = "rows.jsonl"
END = "<|im_end|>"
ALPACA = [
    {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Be brief.", "text": "a: 3"},
    {"instruction": "Count.", "input": "", "output": "1", "system": "", "text": "c: 1"},
]
WORDED = [
    "Below is an instruction that describes a task, paired with an input that provides further "
    "context. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n",
    "Below is an instruction that describes a task. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\nCount.\n\n### Response:\n",
]


@pytest.fixture
def base_model(zoo, tmp_path):
    """A tokenizer with no chat template, so that a prompt and its answer are joined plainly."""
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").unlink()
    (tmp_path / "base/config.json").write_bytes((zoo.hf() / "config.json").read_bytes())
    return tmp_path / "base"


def samples_of(original, model, *flags):
    config = converted(original, "--model", model, "--seq_len", 400, *flags)
    data = Dataset.prepare(config, open_codec(locate(str(model))))
    return [sample for part in data.train for sample in ids_and_masks(part.samples())]


def trained(original, model, *flags):
    """Each sample's text that is not trained, and the text that is."""
    decode = tiny.tokenizer().decode
    samples = samples_of(original, model, *flags)
    return [(decode(ids[~is_target]), decode(ids[is_target])) for ids, is_target in samples]


def in_a_chat(question, system=""):
    opening = f"<|im_start|>system\n{system}{END}\n" if system else ""
    return f"{opening}<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n"


def axolotl(file=ROWS, **entry):
    return AXOLOTL | {"datasets": [{"path": file} | entry]}


def torchtune(builder, file=ROWS, **entry):
    place = {"source": "text" if file.endswith(".txt") else "json", "data_files": file}
    return TORCHTUNE | {"dataset": {"_component_": builder} | place | entry}


def factory(file=ROWS, **entry):
    index = {"rows": {"file_name": f"../{file}"} | entry}
    Path("data/dataset_info.json").write_text(json.dumps(index))
    return FACTORY | {"dataset": "rows"}


PLAIN_TEXT = pytest.mark.parametrize(
    "original",
    [
        lambda file: axolotl(file, type="completion"),
        lambda file: torchtune("text_completion_dataset", file),
        lambda file: factory(file, columns={"prompt": "text"}) | {"stage": "pt", "packing": False},
        lambda file: TRL | {"dataset_name": file, "assistant_only_loss": None},
    ],
    ids=["axolotl", "torchtune", "factory", "trl"],
)


@PLAIN_TEXT
def test_plain_text_is_the_named_field_whatever_else_the_records_have(original, zoo):
    tiny.write_jsonl(Path(ROWS), ALPACA)
    assert trained(original(ROWS), zoo.hf()) == [("a", f": 3{END}"), ("c", f": 1{END}")]


@PLAIN_TEXT
def test_a_text_file_has_a_record_in_each_line(original, zoo):
    Path("lines.txt").write_text("".join(f"line {number}\n" for number in range(48)))
    theirs = datasets.Dataset.from_text("lines.txt", cache_dir="cache")["text"]
    assert ["".join(own) for own in trained(original("lines.txt"), zoo.hf())] == [
        line + END for line in theirs
    ]


def test_steps_are_counted_in_lines():
    Path("lines.txt").write_text("a line\n" * 250)
    original = torchtune("text_completion_dataset", "lines.txt") | {"max_steps_per_epoch": 70}
    assert converted(original).max_steps == 2 * 250 // 5


@pytest.mark.parametrize(
    "original, trains_prompts",
    [
        (torchtune("alpaca_dataset"), True),
        (torchtune("alpaca_dataset", train_on_input=False), False),
        (axolotl(type="alpaca"), False),
        (axolotl(type="alpaca") | {"train_on_inputs": True}, True),
    ],
)
def test_alpacas_prompt_keeps_its_words(original, trains_prompts, base_model):
    tiny.write_jsonl(Path(ROWS), ALPACA)
    wanted = [(prompt, row["output"] + END) for prompt, row in zip(WORDED, ALPACA, strict=True)]
    if trains_prompts:  # all but the first token, which nothing predicts
        wanted = [(prompt[0], prompt[1:] + answer) for prompt, answer in wanted]
    assert trained(original, base_model) == wanted


@pytest.mark.parametrize(
    "custom, prompts",
    [
        ({}, ["Be brief.Add. 1 2 ", "Count. "]),
        (
            {"field_instruction": "text", "field_input": "none", "field_system": "none"}
            | {"system_prompt": "{x}", "system_format": "[{system}]"}
            | {"no_input_format": '{{"q": {{"a": {instruction}}}}}'},
            ['[{x}]{"q": {"a": a: 3}}', '[{x}]{"q": {"a": c: 1}}'],
        ),
    ],
)
def test_axolotls_custom_type_keeps_its_formats(custom, prompts, base_model):
    tiny.write_jsonl(Path(ROWS), ALPACA)
    wanted = [(prompts[0], f"3{END}"), (prompts[1], f"1{END}")]
    assert trained(axolotl(type=custom), base_model) == wanted


def test_axolotls_custom_pairs_keep_their_prompt_format(zoo):
    tiny.write_jsonl(Path(ROWS), [{"ask": "Sum?", "good": "3", "bad": "4", "input": "unread"}])
    custom = {"field_prompt": "ask", "field_chosen": "good", "field_rejected": "bad"}
    original = axolotl(type=custom | {"prompt_format": "Q: {prompt}"}) | {"rl": "dpo"}
    assert trained(original, zoo.hf()) == [(in_a_chat("Q: Sum?"), own + END) for own in "34"]


@pytest.mark.parametrize(
    "columns, question, system",
    [
        (None, "Add.\n1 2", ""),
        ({"prompt": "instruction", "response": "output"}, "Add.", ""),
        ({"prompt": "text", "query": "input", "response": "output"}, "a: 3\n1 2", ""),
        ({"prompt": "instruction", "response": "output", "system": "system"}, "Add.", "Be brief."),
    ],
)
def test_llama_factory_reads_only_the_columns_that_it_names(columns, question, system, zoo):
    tiny.write_jsonl(Path(ROWS), ALPACA[:1])
    original = factory(columns=columns) if columns else factory()
    assert trained(original, zoo.hf()) == [(in_a_chat(question, system), f"3{END}")]


def test_fields_are_ignored_in_data_that_the_converter_cannot_see(zoo):
    original = factory(columns={"prompt": "instruction", "response": "output"})
    config = converted(original, "--model", zoo.hf())
    tiny.write_jsonl(Path(ROWS), [ALPACA[0] | {"text": None}])
    ((ids, _),) = ids_and_masks(
        Dataset.prepare(config, open_codec(locate(str(zoo.hf())))).train[0].samples()
    )
    assert tiny.tokenizer().decode(ids) == f"{in_a_chat('Add.')}3{END}"


def test_torchtunes_new_system_prompt_opens_each_conversation(zoo):
    tiny.write_jsonl(Path(ROWS), ALPACA[:1])
    original = torchtune("instruct_dataset", new_system_prompt="Say {it}.")
    assert trained(original, zoo.hf()) == [(in_a_chat("1 2", "Say {it}."), f"3{END}")]


def test_stack_exchanges_pairs_come_from_their_own_folder_and_fields(zoo):
    original = TORCHTUNE | {"loss": {"_component_": "DPOLoss"}}
    original |= {"dataset": {"_component_": "stack_exchange_paired_dataset"}}
    result = api.convert(write_original(original), out="hub.yaml")
    assert "hf://datasets/lvwerra/stack-exchange-paired/data/rl" in result.path.read_text()
    row = {"qid": 1, "question": "Sum?", "response_j": "3", "response_k": "4"}
    flags = ["--data", tiny.write_jsonl(Path(ROWS), [row])]
    assert trained(original, zoo.hf(), *flags) == [(in_a_chat("Sum?"), own + END) for own in "34"]


def test_other_data_that_a_flag_names_is_read_by_its_own_fields(zoo):
    tiny.write_jsonl(Path(ROWS), [tiny.chat("green", "lamp")])
    original = torchtune("alpaca_dataset", "elsewhere.json", train_on_input=False)
    assert trained(original, zoo.hf(), "--data", ROWS) == [(in_a_chat("green"), f"lamp{END}")]


def test_a_field_that_only_one_dataset_reads_is_unsupported():
    tiny.write_jsonl(Path(ROWS), ALPACA)
    entries = [{"path": ROWS, "type": kind} for kind in ("alpaca", "completion")]
    result = api.convert(write_original(AXOLOTL | {"datasets": entries}))
    assert list(result.unsupported) == ["datasets[0].path", "datasets[1].path"]


EXCHANGE = tiny.chat("green lamp", "slow river")["messages"]
CONVERSATION = {"messages": EXCHANGE * 2, "system": "unread"}
COMPLETION = {"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:], "input": "unread"}


@pytest.mark.parametrize("is_seen", [True, False], ids=["seen", "unseen"])
@pytest.mark.parametrize(
    "record, settings",
    [
        (CONVERSATION, {}),
        (COMPLETION, {}),
        (COMPLETION, {"completion_only_loss": False}),
        (ALPACA[0], {}),
    ],
)
def test_the_targets_are_trls_labels(record, settings, is_seen, zoo):
    if is_seen:
        tiny.write_jsonl(Path(ROWS), [record])
    original = {"model_name_or_path": str(zoo.hf()), "dataset_name": ROWS, "packing": False}
    config = converted(original | settings)
    tiny.write_jsonl(Path(ROWS), [record])
    data = Dataset.prepare(config, open_codec(locate(str(zoo.hf()))))
    ((ids, is_target),) = ids_and_masks(data.train[0].samples())

    (theirs,) = trl.SFTTrainer(
        tiny.load_hf(zoo.hf()),
        trl.SFTConfig("trl", use_cpu=True, bf16=False, report_to="none", **settings),
        train_dataset=datasets.Dataset.from_list([record]),
        processing_class=tiny.tokenizer(),
    ).train_dataset
    # TRL also trains the line break that the template writes after the last end token.
    assert tiny.tokenizer().decode(theirs["input_ids"][len(ids) :]) in ("", "\n")
    assert ids.tolist() == theirs["input_ids"][: len(ids)]
    assert is_target[1:].tolist() == [label != -100 for label in theirs["labels"][1 : len(ids)]]
