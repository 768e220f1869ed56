"""Tiny models that end their answers and call tools, and configs that train on what they sample."""

import copy
import random
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from finetune.checkpoint.format import checkpoint_path
from finetune.checkpoint.history import read_rows
from finetune.checkpoint.locating import open_model
from finetune.export.export import export
from finetune.inference.episodes import run_episodes
from finetune.weights.peft import ADAPTER_FILE
from finetune.weights.tensors import Lazy
from tests.support import stock, tiny, user_code
from tests.support.against_peft import load_stock
from tests.support.launch import assert_same_tensors, gradients, run_cases

GROUP_SIZE = 4
TEMPERATURE = 0.7
TWO_STEPS = dict(max_steps=2, ckpt_freq=1, no_eval=True, optim={"lr": 2e-2, "schedule": "constant"})
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool.function.name }} "
    "{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each is one token. The second call fails.
CALLS = [
    f'<tool_call>{{"name": "look", "arguments": {{"word": "{word}"}}}}</tool_call>'
    for word in ("lamp", "stone")
]


def functions(*names):
    return [f"{user_code.__file__}:{name}" for name in names]


@torch.no_grad()
def talker(zoo, kind="llama"):
    """Saves a random model for which the stop token and the calls are likely at every position."""
    folder = zoo.root / f"talker-{kind}"
    if folder.exists():
        return folder
    family = tiny if kind in tiny.FAMILIES else stock
    model = family.random_model(kind, tie_word_embeddings=False)
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(CALLS)
    tokenizer.chat_template = TEMPLATE
    generator = torch.Generator().manual_seed(2)
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    table += torch.randn(table.shape[1], generator=generator) * table.std()
    states = []
    hook = head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
    model(input_ids=torch.randint(300, (1, 48), generator=generator), use_cache=False)
    hook.remove()
    mean = states[0].mean(0)
    head.weight -= (head.weight @ mean)[:, None] * mean / mean.square().sum()
    likely = tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *CALLS])
    head.weight[likely] = torch.tensor([[3.4], [2.9], [2.5]]) * mean / mean.square().sum()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def prompts(modes, seed=0):
    """Returns a record for each mode, which the rewards read. Some share a system prompt."""
    rng = random.Random(seed)
    records = []
    for number, mode in enumerate(modes):
        system = "green lamp under north window" if number % 3 else None
        *asked, _ = tiny.chat(tiny.sentence(rng, 2, 7), "", system)["messages"]
        records.append({"prompt": asked, "mode": mode})
    return records


def _config(zoo, run_dir, model, objective, changes):
    files = {
        "instruct_data": prompts(["plain", "flat", "gaps", "plain"]),
        "eval_instruct_data": prompts(["plain", "gaps"], seed=1),
    }
    data = {}
    for key, records in files.items():
        path = zoo.root / f"prompts-{key}.jsonl"
        data[key] = str(path) if path.exists() else tiny.write_jsonl(path, records)
    objective = dict(group_size=GROUP_SIZE, max_tokens=8, temperature=TEMPERATURE) | objective
    settings = dict(data=data, objective=objective, records_per_step=4, seq_len=48)
    settings |= dict(checkpoint=False, held_out_samples=0)
    return zoo.config(run_dir, model or talker(zoo), **settings | copy.deepcopy(changes))


def grpo_config(zoo, run_dir, model=None, tools=False, **changes):
    objective = dict(
        rewards=functions("mean_id", "length", "checksum"), reward_weights=[1.5, -0.4, 1]
    )
    if tools:
        objective |= dict(tools=functions("look"), max_tokens=48, max_turns=3)
    return _config(zoo, run_dir, model, objective, changes)


def on_policy_config(zoo, run_dir, model=None, teacher=None, **changes):
    """The teacher is wider, caps its logits, and has more rows that only pad its table."""
    teacher = teacher or with_our_tokenizer(zoo, zoo.hf("gemma2", hidden_size=96, vocab_size=400))
    objective = dict(on_policy=True, teacher=str(teacher), group_size=2)
    return _config(zoo, run_dir, model, objective, {"data__ignore_fields": ["mode"]} | changes)


def with_our_tokenizer(zoo, model):
    """Returns the model with the tokenizer of `talker`."""
    folder = Path(f"{model}-calls")
    if not folder.exists():
        folder.mkdir()
        for path in Path(model).iterdir():
            is_ours = path.name.startswith(("tokenizer", "chat_template"))
            (folder / path.name).symlink_to(talker(zoo) / path.name if is_ours else path)
    return folder


@contextmanager
def recorded_episodes(change=lambda episode: None, of="rollouts"):
    """Yields a list that gets each step's episodes, which `change` may edit before they train."""
    steps = []

    def run_and_record(sampler, runner):
        run_episodes(sampler, runner)
        for episode in runner.episodes:
            change(episode)
        steps.append(runner.episodes)

    with mock.patch(f"finetune.training.{of}.run_episodes", run_and_record):
        yield steps


def second_step(config, **options):
    """Runs it, and returns its second step's episodes and the adapted model that sampled them."""
    with recorded_episodes(**options) as steps:
        run_cases(1, [config])
    adapter = checkpoint_path(Path(config["run_dir"]), 1) / "peft"
    base = load_stock(config["model_id_or_path"])
    return steps[1], PeftModel.from_pretrained(base, adapter, is_trainable=True)


def assert_second_gradients_are(model, run_dir):
    """PEFT reads our gradients as an adapter, and so puts each beside the model's own.

    It fuses an expert's gate and up adapters into blocks. An adapter of ones shows where those are.
    """
    base, trained = open_model(None, checkpoint_path(run_dir, 1))
    ours = {name[2:]: each for name, each in gradients(run_dir).items() if name.startswith("2/")}
    parameters = [each for each in model.parameters() if each.requires_grad]

    def as_in_peft(name, change):
        tensors = {key: Lazy.of(change(each)) for key, each in ours.items()}
        export(base, replace(trained, tensors=tensors), "peft", run_dir / name)
        set_peft_model_state_dict(model, load_file(run_dir / name / ADAPTER_FILE))
        return parameters_to_vector(parameters).detach()

    is_ours = as_in_peft("ones", torch.ones_like) == 1
    assert is_ours.sum() == sum(each.numel() for each in ours.values())
    got = as_in_peft("gradients", torch.clone)[is_ours]
    want = parameters_to_vector(each.grad for each in parameters)[is_ours]
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)
    assert want.abs().median() > 1e-4


def answer_logits(model, episode):
    """Returns the logits that predict its sampled tokens, (tokens, vocabulary)."""
    ids = torch.tensor([episode.prompt + episode.tokens[:-1]])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(episode.prompt) - 1 :]
    return logits[torch.tensor(episode.is_sampled)]


def rows(run_dir, kind):
    """Returns the rows without what depends on the clock, the layout or where a run resumed."""
    skipped = ("at", "computed_tokens", "flops", "mfu", "percent_done", "train_loss")
    skipped += ("busiest_rank_share", "even_rank_share")
    return [
        {
            key: value
            for key, value in row.items()
            if key not in skipped and not any(part in key for part in ("sec", "mem", "wps", "eta"))
        }
        for row in read_rows(Path(run_dir), kind)
    ]


def assert_same_rows(got, want, tolerance=1e-5):
    """Compares every figure, and so the checksum of all answers, and the answers that are kept."""
    for kind in ("train", "eval"):
        assert len(rows(got, kind)) == len(rows(want, kind))
        for ours, theirs in zip(rows(got, kind), rows(want, kind), strict=True):
            assert ours.keys() == theirs.keys()
            for key, value in theirs.items():
                if isinstance(value, float) and "checksum" not in key:
                    assert abs(ours[key] - value) <= tolerance * (1 + abs(value)), (
                        key,
                        ours,
                        theirs,
                    )
                else:
                    assert ours[key] == value, (key, ours, theirs)
    assert rows(got, "rollouts") == rows(want, "rollouts") != []


def assert_same_rollout_run(got, want):
    assert_same_rows(got, want)
    assert_same_tensors(gradients(got), gradients(want))
    assert max(tensor.abs().max() for tensor in gradients(want).values()) > 0.01
