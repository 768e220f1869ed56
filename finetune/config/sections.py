"""The keys under `data`, `lora`, `objective`, `optim`, `wandb` and `mlflow`."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, Strict, model_validator

from finetune.config.values import (
    AnyCase,
    Count,
    EmptyIsDefault,
    Number,
    OneOrMore,
    PathText,
    Switch,
    Text,
    Texts,
    Verbatim,
    as_switch,
)
from finetune.errors import UserError, brief, nearest
from finetune.io.user_functions import is_function
from model.lora import LoraArgs
from model.native.projections import PROJECTIONS, TARGET_NAMES, resolve_targets

NEVER_SAVED = {"to_dict": False}  # a field's metadata
COLUMNS = (
    "messages",
    "tools",
    "system",
    "prompt",
    "input",
    "completion",
    "chosen",
    "rejected",
    "reasoning",
    "text",
    "role",
    "content",
    "keep",
    "images",
)
TEMPLATES = ("system", "prompt", "completion")
# The keys that say how records are read. Commands without a config take them as flags.
READING_KEYS = (
    *TEMPLATES,
    "columns",
    "map",
    "ignore_fields",
    "ignore_files",
    "image_hosts",
    "encoding",
    "header",
    "split_lines",
    "on_error",
)
TEXT_METRICS = ("exact_match", "exact_match_ignore_case", "f1", "rouge_l", "chrf")
BUILT_IN_METRICS = (*TEXT_METRICS, "valid_json", "tool_call_accuracy", "tool_name_accuracy")
_DEFAULT_SCALING = 2.0
_SAMPLING_KEYS = ("group_size", "max_tokens")
_TOOL_KEYS = ("tools", "environment", "max_turns")
_REWARD_KEYS = ("rewards", "reward_weights", "answer_regex", "scale_rewards", "timeout")
_KEYS_BY_OBJECTIVE = {
    "sft": (),
    "dpo": ("beta", "label_smoothing", "sft_weight"),
    "simpo": ("beta", "margin", "label_smoothing", "sft_weight"),
    "orpo": ("beta", "sft_weight"),
    "distill": ("teacher", "temperature", "quantize_teacher", "on_policy", *_SAMPLING_KEYS),
    "grpo": ("beta", "temperature", *_SAMPLING_KEYS, *_REWARD_KEYS, *_TOOL_KEYS),
}

Functions = Annotated[Texts, EmptyIsDefault, OneOrMore]
Sources = Annotated[Text | Annotated[list[Any], Strict()], EmptyIsDefault]


def keys_of_objective(kind: str, on_policy: bool) -> list[str]:
    """Returns the keys under `objective` that have an effect."""
    unused = () if kind == "grpo" or on_policy else ("on_policy", *_SAMPLING_KEYS)
    return [name for name in _KEYS_BY_OBJECTIVE.get(kind, ()) if name not in unused]


def require_known_metric(name: str, key: str) -> None:
    if not is_function(name) and name not in BUILT_IN_METRICS:
        raise UserError(
            f"{key}: {brief(name, 80)} is no built-in metric. {nearest(name, BUILT_IN_METRICS)} "
            "A function of your own is written as file.py:name."
        )


class Section:
    __pydantic_config__ = ConfigDict(extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _read_empty(cls, entries: Any) -> Any:
        return {} if entries is None else entries


@dataclass(frozen=True)
class InstructConfig(Section):
    """How conversations are trained."""

    shuffle: Switch = True
    """Shuffle data.instruct_data in each epoch."""
    dynamic_chunk_fn_call: Switch = True
    """If false, only the last turn of a conversation that lists tools is trained."""


@dataclass(frozen=True)
class DataConfig(Section):
    """What to train and evaluate on."""

    data: Sources = ""
    """Training sources, usually plain text. This or data.instruct_data is required."""
    shuffle: Switch = True
    """Shuffle data.data in each epoch."""
    instruct_data: Sources = ""
    """Training sources, usually conversations."""
    eval_instruct_data: Sources = ""
    """Evaluation sources, usually conversations."""
    eval_data: Sources = ""
    """Plain-text evaluation sources."""
    eval_fraction: Annotated[Number, Field(ge=0, le=0.9)] = 0.0
    """The share of training samples to hold out as a validation set, up to 0.9."""
    instruct: InstructConfig = field(default_factory=InstructConfig)
    columns: Annotated[dict[Verbatim, Verbatim], EmptyIsDefault] = field(default_factory=dict)
    """Your names for the records' fields, as in --data.columns.prompt question."""
    prompt: Text | None = None
    """Makes each record's prompt from text with {column} in it, or from constant text."""
    completion: Text | None = None
    """Makes each record's answer in the same way."""
    system: Text | None = None
    """Makes each conversation's system prompt in the same way."""
    map: Text | None = None
    """A function, as file.py:name or module:name, from a record to a record, a list or None."""
    ignore_fields: Annotated[Texts, EmptyIsDefault] = field(default_factory=list)
    """Fields to leave out. Any other text that would go unused stops the run."""
    ignore_files: Annotated[Texts, EmptyIsDefault] = field(default_factory=list)
    """Files of a folder, or sheets of a workbook, to leave out: names, or patterns with *."""
    image_hosts: Annotated[Texts, EmptyIsDefault, OneOrMore] = field(default_factory=list)
    """The hosts from which a record's image URLs may be fetched: names, or patterns with *."""
    encoding: Text = "utf-8"
    """The encoding of text files that have no byte-order mark, such as cp1252."""
    header: Switch = True
    """If false, a table's first row is a record, and its columns are column_1, column_2..."""
    split_lines: Switch = False
    """Make a record of each line of a .txt or .md document, and not one of the whole file."""
    train_on_prompts: Switch | Annotated[Literal["messages"], AnyCase] = False
    """Include prompts in the loss mask. With messages, not those of prompt-completion records."""
    on_error: Annotated[Literal["stop", "skip"], AnyCase] = "stop"
    """What to do about a bad record. Both choices list its file, line and cause."""
    max_bad_share: Annotated[Number, Field(ge=0, le=1)] = 1.0
    """Stop if more than this share of a source's records is skipped, as bad or as too long."""
    too_long: Annotated[Literal["truncate", "skip", "stop"], AnyCase] = "stop"
    """What to do about a conversation longer than seq_len. Plain text is split."""

    def __post_init__(self) -> None:
        for name in self.columns:
            if name not in COLUMNS:
                suggestion = nearest(name, COLUMNS)
                raise UserError(f"data.columns.{brief(name)} is not a field. {suggestion}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(
                f"data.encoding: {brief(self.encoding, 40)} is not a text encoding. "
                "Give one of Python's names, such as cp1252, cp1250, shift_jis or utf-16-le."
            ) from None

    @property
    def has_eval(self) -> bool:
        return bool(self.eval_instruct_data or self.eval_data or self.eval_fraction)


@dataclass(frozen=True)
class LoraConfig(Section):
    """The adapters."""

    enable: Switch = True
    """Train LoRA adapters. If false, every weight is trained (full fine-tuning)."""
    rank: Annotated[Count, Field(le=2**14)] = 16
    """The rank of each adapter."""
    scaling: Annotated[Number, Field(gt=0)] | None = None
    """Multiplies the adapter's output. It is 2 unless this or lora.alpha is set."""
    alpha: Annotated[Number, Field(gt=0)] | None = None
    """In place of lora.scaling, which becomes alpha / rank."""
    dropout: Annotated[Number, Field(ge=0, le=0.99)] = 0.0
    """Dropout on the adapter's input."""
    targets: Texts | Text | None = None
    """The linear layers to adapt, by the model's own names or Mistral's. Unset, all of them."""
    rslora: Switch = False
    """Make the scaling alpha / sqrt(rank). Needs lora.alpha."""
    dora: Switch = False
    """Also train a magnitude for each output row (DoRA)."""
    vision: Switch = False
    """Also adapt every linear layer of the vision tower and its projector."""
    train_embeddings: Switch | Annotated[Literal["new"], AnyCase] | None = None
    """Train the embedding and the head. With new or unset, only added or untrained tokens' rows."""

    @model_validator(mode="before")
    @classmethod
    def _read_empty(cls, entries: Any) -> Any:
        """Refuses a bare `lora:`, which could mean the default adapters, or none."""
        if entries is None:
            raise UserError("lora is empty. Remove it for the defaults, or set lora.enable: false.")
        return entries

    def __post_init__(self) -> None:
        if self.scaling and self.alpha:
            raise UserError("lora.scaling and lora.alpha say the same thing. Keep one.")
        if self.rslora and not self.alpha:
            raise UserError("lora.rslora divides lora.alpha by sqrt(rank). Set lora.alpha.")
        if self.targets is not None and not self._target_names():
            raise UserError(f"lora.targets is empty. Choose from {' '.join(PROJECTIONS)}.")
        if self.dora and not self.enable:
            raise UserError("lora.dora needs lora.enable: true.")
        if self.vision and not self.enable:
            raise UserError("lora.vision needs lora.enable: true.")
        if self.train_embeddings and not self.enable:
            raise UserError("lora.train_embeddings needs lora.enable: true.")

    def _target_names(self) -> tuple[str, ...]:
        if isinstance(self.targets, str):
            return tuple(self.targets.replace(",", " ").split())
        return tuple(self.targets or ())

    def _effective_scaling(self) -> float:
        if not self.alpha:
            return self.scaling or _DEFAULT_SCALING
        if self.rslora:
            return self.alpha / math.sqrt(self.rank)
        return self.alpha / self.rank

    @property
    def projections(self) -> tuple[str, ...]:
        """The targets as a run records them: each of the native projections has one name."""
        names = self._target_names() or PROJECTIONS
        native = resolve_targets(name for name in names if name in TARGET_NAMES)
        return (*native, *sorted(set(names) - TARGET_NAMES.keys()))

    @property
    def args(self) -> LoraArgs:
        return LoraArgs(
            rank=self.rank,
            scaling=self._effective_scaling(),
            dropout=self.dropout,
            dora=self.dora,
            targets=self._target_names() or None,
            vision=self.vision,
        )


@dataclass(frozen=True)
class ObjectiveConfig(Section):
    """What training minimises."""

    kind: Annotated[Literal["sft", "dpo", "simpo", "orpo", "distill", "grpo"], AnyCase] = "sft"
    """Cross-entropy, a preference loss, the divergence from a teacher, or rewards (GRPO)."""
    beta: Annotated[Number, Field(ge=0)] = 0.1
    """Scales the rewards. For orpo it weights the odds ratio, and for grpo (unset, 0) a KL term."""
    margin: Annotated[Number, Field(ge=0)] = 0.5
    """For simpo, how far the chosen answer's reward should be above the rejected one's."""
    label_smoothing: Annotated[Number, Field(ge=0, le=0.49)] = 0.0
    """For dpo and simpo, the share of the preference pairs that may be mislabelled."""
    sft_weight: Annotated[Number, Field(ge=0)] | None = None
    """Adds the chosen answer's mean cross-entropy, with this weight. Unset, 0, or 1 for orpo."""
    teacher: PathText | None = None
    """For distill, a model or a checkpoint with the same tokenizer."""
    temperature: Annotated[Number, Field(gt=0)] = 1.0
    """For distill and grpo, divides the logits, in the loss and in any sampling."""
    quantize_teacher: Annotated[Literal["auto", "none", "int8", "nf4", "fp8"], AnyCase] = "auto"
    """How the teacher is quantised. With auto, as it was trained, or as quantize says."""
    on_policy: Switch = False
    """For distill, the student writes the answers, and minimises KL(student || teacher)."""
    group_size: Annotated[Count, Field(le=1024)] = 8
    """The answers that are sampled for each prompt. For distill it is 1 unless set."""
    max_tokens: Annotated[Count, Field(le=2**20)] = 512
    """The longest sampled answer, in tokens, with any tool results."""
    rewards: Functions = field(default_factory=list)
    """For grpo, built-in metrics, or functions as file.py:name with TRL's signature."""
    reward_weights: Annotated[list[Number], EmptyIsDefault, OneOrMore] = field(default_factory=list)
    """A weight for each of objective.rewards. Unset, they are all 1."""
    answer_regex: Text | None = None
    """The built-in metrics compare its last match in an answer, or with last_number, that."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], AnyCase] = "group"
    """Divide advantages by the standard deviation of their group, of their step, or by none."""
    tools: Functions = field(default_factory=list)
    """For grpo, typed functions with docstrings that the model may call, as file.py:name."""
    environment: Text | None = None
    """For grpo, a class or function, as file.py:name, that makes each episode's environment."""
    max_turns: Annotated[Count, Field(le=10**4)] = 10
    """The most turns that the model takes in an episode with tools."""
    timeout: Annotated[Number, Field(gt=0, le=10**6)] | None = None
    """Seconds for one call of a tool or reward. Unset, 60, and for a reward 2 more an answer."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_by_kind(cls, entries: Any) -> Any:
        """Chooses the kind that the keys imply, and the defaults that depend on the kind."""
        if not isinstance(entries, dict):
            return entries
        if entries.get("rewards") or entries.get("environment") or entries.get("tools"):
            entries = {"kind": "grpo"} | entries
        if str(entries.get("kind")).strip().lower() == "grpo":
            return {"beta": 0.0} | entries
        if as_switch(entries.get("on_policy")) is True:
            return {"kind": "distill", "group_size": 1} | entries
        return entries

    def __post_init__(self) -> None:
        if self.on_policy and (self.rewards or self.environment):
            raise UserError(
                "objective.on_policy learns from a teacher, and objective.rewards and "
                "objective.environment are for grpo. Keep one of the two."
            )
        for name in self._changed_keys():
            if name not in _KEYS_BY_OBJECTIVE[self.kind]:
                kinds = [kind for kind, names in _KEYS_BY_OBJECTIVE.items() if name in names]
                raise UserError(
                    f"objective.{name} has no effect with objective.kind: {self.kind}. "
                    f"Remove it, or choose {' or '.join(kinds)}."
                )
            if name in _SAMPLING_KEYS and not self.generates:
                raise UserError(f"objective.{name} needs objective.on_policy: true.")
        if self.kind == "distill" and not self.teacher:
            key = "objective.on_policy" if self.on_policy else "objective.kind: distill"
            raise UserError(f"{key} needs objective.teacher.")
        if self.has_pairs and not self.beta:
            raise UserError(f"objective.beta should be above 0 for {self.kind}, not 0.")
        if self.kind == "grpo":
            self._check_rewards()

    def _changed_keys(self) -> Iterator[str]:
        for key in fields(self)[1:]:
            if getattr(self, key.name) not in (key.default, []):
                yield key.name

    def _check_rewards(self) -> None:
        if not self.rewards and not self.environment:
            raise UserError(
                f"{'objective.tools' if self.tools else 'objective.kind: grpo'} needs "
                "objective.rewards, such as exact_match or rewards.py:name."
            )
        for name in self.rewards:
            require_known_metric(name, "objective.rewards")
        for key, name in self.functions:
            if not is_function(name):
                raise UserError(
                    f"{key} should be file.py:name or module:name, not {brief(name, 80)}."
                )
        for key, names in (("rewards", self.rewards), ("tools", self.tools)):
            if len(set(names)) < len(names):
                raise UserError(f"objective.{key} lists a name twice. Keep one.")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise UserError(
                f"objective.reward_weights has {len(self.reward_weights)} number(s) for "
                f"{len(self.rewards)} reward(s). Give one for each."
            )
        if self.reward_weights and not any(self.reward_weights) and not self.environment:
            raise UserError("objective.reward_weights are all 0, so nothing is learned. Raise one.")
        if self.group_size < 2:
            raise UserError(
                "objective.group_size should be at least 2, since grpo compares a prompt's answers."
            )
        if self.max_turns != ObjectiveConfig.max_turns and not self.has_tools:
            raise UserError("objective.max_turns needs objective.tools or objective.environment.")

    @property
    def generates(self) -> bool:
        """Says whether each step samples its own answers, so that the records are prompts."""
        return self.kind == "grpo" or self.on_policy

    @property
    def generating_key(self) -> str:
        """Names, for a message, the setting that makes a run sample its answers."""
        return "objective.on_policy" if self.on_policy else "objective.kind: grpo"

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def functions(self) -> list[tuple[str, str]]:
        """The user's own functions, each after the key that names it."""
        named = [("objective.rewards", name) for name in self.rewards if is_function(name)]
        named += [("objective.tools", name) for name in self.tools]
        return named + ([("objective.environment", self.environment)] if self.environment else [])

    @property
    def has_pairs(self) -> bool:
        return self.kind in ("dpo", "simpo", "orpo")

    @property
    def longest_unit(self) -> str:
        """Names, for a message, the longest thing that must fit in one micro-batch."""
        if self.generates:
            return "prompt, with its answer,"
        return "pair, with both its answers," if self.has_pairs else "sample"

    @property
    def has_reference(self) -> bool:
        return self.kind == "dpo"

    @property
    def supervised_weight(self) -> float:
        if self.sft_weight is None:
            return 1.0 if self.kind == "orpo" else 0.0
        return self.sft_weight


@dataclass(frozen=True)
class OptimConfig(Section):
    """AdamW and its schedule."""

    lr: Annotated[Number, Field(ge=0)] = 1e-4
    """The peak learning rate. Unset, it follows from the model's width and the objective."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.1
    """Weight decay. It is not applied to norms and biases."""
    pct_start: Annotated[Number, Field(ge=0, le=1)] = 0.05
    """The share of the steps that is warm-up."""
    schedule: Annotated[Literal["onecycle", "cosine", "linear", "constant"], AnyCase] = "onecycle"
    """The learning rate schedule."""
    embedding_lr: Annotated[Number, Field(ge=0)] | None = None
    """The peak learning rate of the embedding and the head, or their rows. Unset, optim.lr."""
    embedding_weight_decay: Annotated[Number, Field(ge=0)] | None = None
    """The weight decay of the embedding and the head. Unset, optim.weight_decay."""
    beta1: Annotated[Number, Field(ge=0, le=0.9999)] | None = None
    """AdamW's beta1. Unset, it is 0.9, or with onecycle it moves between 0.95 and 0.85."""
    beta2: Annotated[Number, Field(gt=0, le=0.99999)] = 0.95
    """AdamW's beta2."""
    epsilon: Annotated[Number, Field(gt=0)] | None = None
    """AdamW's epsilon. Unset, 1e-8."""
    warmup_steps: Annotated[Number, Field(ge=0)] | None = None
    """In place of optim.pct_start, a warm-up from 0 over these steps, or below 1 this share."""
    min_lr_ratio: Annotated[Number, Field(ge=0, le=1)] = 0.0
    """The share of the peak that the cosine or linear schedule decays to."""

    def __post_init__(self) -> None:
        if self.min_lr_ratio and self.schedule not in ("cosine", "linear"):
            raise UserError("optim.min_lr_ratio needs optim.schedule: cosine or linear.")
        if self.warmup_steps is None:
            return
        if self.schedule == "onecycle":
            raise UserError("optim.warmup_steps needs optim.schedule: cosine, linear or constant.")
        if self.pct_start != OptimConfig.pct_start:
            raise UserError("optim.warmup_steps and optim.pct_start are both set. Keep one.")
        if self.warmup_steps > 1 and self.warmup_steps % 1:
            raise UserError("optim.warmup_steps should be a whole number, or a share below 1.")


@dataclass(frozen=True)
class WandbConfig(Section):
    """Weights & Biases. Needs the wandb extra."""

    project: Text | None = None
    """The project to log to. Setting it turns the tracker on."""
    run_name: Text | None = None
    """The run's name there. Unset, it is the run's id."""
    offline: Switch = False
    """Log to run_dir only, and send nothing."""
    key: Text | None = field(default=None, repr=False, metadata=NEVER_SAVED)
    """The API key. It is never saved or logged."""


@dataclass(frozen=True)
class MlflowConfig(Section):
    """MLflow. Needs the mlflow extra."""

    tracking_uri: PathText | None = None
    """The server or folder to log to. Setting it turns the tracker on."""
    experiment_name: Text | None = None
    """The experiment that holds the run. Required with mlflow.tracking_uri."""

    def __post_init__(self) -> None:
        if self.tracking_uri and not self.experiment_name:
            raise UserError("mlflow.tracking_uri needs mlflow.experiment_name.")
