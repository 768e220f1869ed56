"""The config's keys, each with its type, bounds and default. A key's docstring is its --help."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from finetune.config.sections import (
    NEVER_SAVED,
    TEXT_METRICS,
    DataConfig,
    LoraConfig,
    MlflowConfig,
    ObjectiveConfig,
    OptimConfig,
    Section,
    WandbConfig,
)
from finetune.config.values import (
    AnyCase,
    Auto,
    Count,
    EmptyIsDefault,
    Labels,
    Number,
    NumberOrInfinity,
    OneOrMore,
    PathText,
    ProcessorSettings,
    StepChoice,
    Switch,
    Texts,
    Variables,
    Whole,
)
from finetune.errors import UserError
from finetune.io.user_functions import is_function, short_name

UNSUPPORTED_KEY = "unsupported"
# Where a config leaves these out, a rule chooses them from the model and the data. Until
# autoconfig/defaults.py has done so, they hold the placeholders below.
CHOSEN_BY_RULE = ("seq_len", "records_per_step", "optim.lr")
# Where it leaves these out, a run that resumes takes the values that it recorded.
KEPT_ON_RESUME = (
    *CHOSEN_BY_RULE,
    "data.shuffle",
    "data.too_long",
    "data.encoding",
    "router_aux_loss_coef",
)
# A run with init_from takes these from that adapter where it leaves them out, and then keeps them.
TAKEN_FROM_INIT_FROM = ("backbone", "lora.rank", "lora.dora", "processor_kwargs")
_BATCH_SIZE_KEYS = {"records_per_step", "seq_len", "batch_size", "num_microbatches"}
_NOT_A_KEY = NEVER_SAVED | {"cmd": False}  # a field's metadata


@dataclass(frozen=True)
class ParallelConfig(Section):
    """The parallel axes. The ranks that they leave over shard the weights (FSDP)."""

    replicate: Count = 1
    """The number of data-parallel copies of the sharded model."""
    tensor: Count = 1
    """The number of ranks that split each layer (tensor parallelism)."""
    pipeline: Count = 1
    """The number of ranks that divide the blocks among them (pipeline parallelism)."""
    context: Count = 1
    """The number of ranks that split each pack's tokens (context parallelism)."""
    expert: Count = 1
    """The number of ranks that divide each block's experts among them (expert parallelism)."""
    pipeline_schedule: Annotated[Literal["1f1b", "interleaved"], AnyCase] = "1f1b"
    """The pipeline schedule. With interleaved, each rank holds two stages."""
    reshard: Switch | Auto = "auto"
    """Reshard weights after each forward and backward. With auto, keep gathered what fits."""
    reshard_adapters: Switch | Auto = "auto"
    """Gather the adapters a block at a time. With auto, only those too large to hold whole."""


@dataclass(frozen=True)
class Config(Section):
    """The model, the steps, the device, and what is saved."""

    model_id_or_path: Annotated[PathText, EmptyIsDefault] = ""
    """A model folder or Hugging Face id. Required."""
    run_dir: Annotated[PathText, EmptyIsDefault] = ""
    """The output folder. If it holds this run, training resumes. Required."""
    backbone: Annotated[Literal["auto", "native", "transformers"], AnyCase] = "auto"
    """Whose modules run the model. With auto, ours for the families that we have."""
    data: DataConfig = field(default_factory=DataConfig)
    chat_template: PathText | None = None
    """A Jinja file, Jinja text, or a model to take the template from. Unset, the model's own."""
    chat_template_kwargs: Annotated[Variables, EmptyIsDefault] = field(default_factory=dict)
    """Variables for the template, such as enable_thinking. A record's values win."""
    processor_kwargs: Annotated[ProcessorSettings, EmptyIsDefault] = field(default_factory=dict)
    """Settings for the model's image processor, such as do_image_splitting or max_pixels."""
    tokenizer: Annotated[Literal["auto", "mistral", "hf"], AnyCase] = "auto"
    """Which tokenizer to use, where a model has both. With auto, that of its weights' format."""

    seq_len: Annotated[Whole, Field(ge=2, le=2**24)] = 2048
    """The longest sample, not counting a sampled answer. Unset, it holds the data's longest."""
    records_per_step: Annotated[Count, Field(le=2**20)] | None = None
    """The global batch size, in records. It is split into micro-batches automatically."""
    batch_size: Annotated[Count, Field(le=2**16)] = 1
    """A pack (micro-batch) has up to batch_size x seq_len tokens, doubled for preference pairs."""
    num_microbatches: Annotated[Count, Field(le=2**16)] = 1
    """Packs that each data-parallel rank runs in a step (gradient accumulation)."""
    max_steps: Annotated[Count, Field(le=10**8)] | None = None
    """Optimizer steps. Without this or num_epochs, whole epochs of about 100 steps in all."""
    num_epochs: Annotated[Count, Field(le=10**4)] | None = None
    """In place of max_steps, train each sample, or the heaviest source's, this often."""
    max_norm: Annotated[NumberOrInfinity, Field(gt=0)] = 1.0
    """Gradient clipping: the largest gradient norm."""
    router_aux_loss_coef: Annotated[Number, Field(ge=0)] | None = None
    """Without LoRA, the weight of the experts' load-balancing loss. Unset, the model's own."""
    seed: Annotated[Whole, Field(ge=0, le=2**63 - 1)] = 0
    """Seeds the adapters, the data order and dropout."""
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    init_from: PathText | None = None
    """A checkpoint, an adapter or a run folder to start from, with a fresh optimizer."""
    init_from_step: StepChoice | None = None
    """Which checkpoint of a run folder. Unset, the last, unless an earlier one is better."""

    device: Annotated[Literal["auto", "cpu", "cuda", "neuron", "xla"], AnyCase] = "auto"
    """The kind of device to train on."""
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], AnyCase] = "auto"
    """The compute precision. Trained weights are always held in float32."""
    quantize: Annotated[Literal["int8", "nf4", "fp8"], AnyCase] | None = None
    """Quantise the blocks' frozen weights to this format. With nf4, this is QLoRA."""
    compile: Switch | Auto = "auto"
    """Compile each block. With auto, only on CUDA, and only if the run is long enough."""
    checkpoint: Switch | Annotated[Whole, Field(ge=0)] | Auto = "auto"
    """Gradient checkpointing in every block, in this many, or in as few as memory allows."""
    offload_activations: Switch = False
    """Keep the inputs of checkpointed blocks in host memory, for long samples on a GPU."""
    share_prefixes: Switch = True
    """Compute a prefix that samples of a step have in common once."""
    static_shapes: Switch = False
    """Pad every micro-batch to one shape, as Neuron does."""
    parallel: ParallelConfig = field(default_factory=ParallelConfig)

    ckpt_freq: Whole = 0
    """Steps between checkpoints. The last step is always saved."""
    ckpt_minutes: Annotated[Number, Field(ge=0)] = 15.0
    """Also save when this long has passed since the last checkpoint. With 0, never."""
    no_ckpt: Switch = False
    """Save no checkpoint, so the run can't resume."""
    save_adapters: Switch = True
    """If false, each checkpoint holds the merged model."""
    num_ckpt_keep: Count | None = 3
    """The newest checkpoints to keep, beside the best one. With null, all are kept."""
    keep_optimizer: Switch = True
    """If false, a finished run drops its optimizer state. It exports, but can't be extended."""
    mirror: PathText | None = None
    """A URL or folder that run_dir is copied to as it grows. A new machine resumes from it."""
    labels: Annotated[Labels, EmptyIsDefault] = field(default_factory=dict)
    """Your own notes, kept in the run and its exports, as in --labels.team search."""
    no_eval: Switch | None = None
    """Skip evaluation. Unset, a run evaluates if it has evaluation data."""
    eval_freq: Whole = 0
    """Steps between evaluations. There is also one before the first step and after the last."""
    metrics: Annotated[Texts, EmptyIsDefault, OneOrMore] = field(default_factory=list)
    """Built-in names or file.py:name, scored at each evaluation. The first picks the best step."""
    early_stopping: Annotated[Whole, Field(ge=0)] = 0
    """Stop after this many evaluations without a new best. With 0, never."""
    log_freq: Whole = 1
    """Steps between logged rows."""
    sample_prompts: Annotated[Texts, EmptyIsDefault] = field(default_factory=list)
    """Prompts that are answered greedily at each evaluation."""
    held_out_samples: Annotated[Whole, Field(ge=0, le=100)] = 0
    """How many held-out conversations are answered in the same way."""
    sample_max_tokens: Annotated[Count, Field(le=2**16)] = 64
    """The longest such answer, in tokens."""
    wandb: WandbConfig = field(default_factory=WandbConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    world_size: Whole | None = field(default=None, metadata=NEVER_SAVED)
    """Accepted and ignored, since torchrun decides."""
    left_out: frozenset[str] = field(default=frozenset(), compare=False, metadata=_NOT_A_KEY)
    """The keys that the user did not set, and that are still to be filled in."""

    @model_validator(mode="before")
    @classmethod
    def _note_left_out(cls, entries: Any) -> Any:
        if not isinstance(entries, dict):
            return entries
        if "left_out" in entries:
            raise UserError("left_out is not a config key. Remove it.")
        given = {key for key, _ in dotted(entries)} | (entries.keys() & {"processor_kwargs"})
        if given & _BATCH_SIZE_KEYS:  # each of them keeps its meaning for a step of packs
            given.add("records_per_step")
        fillable = KEPT_ON_RESUME + (TAKEN_FROM_INIT_FROM if entries.get("init_from") else ())
        return entries | {"left_out": frozenset(fillable) - given}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, entries: Any) -> Any:
        """Refuses a config that still lists settings which `init --from` could not convert."""
        if not isinstance(entries, dict):
            return entries
        if entries.get(UNSUPPORTED_KEY):
            raise UserError(
                f"`{UNSUPPORTED_KEY}` lists settings of the original config that shardtune can't "
                "follow, so this run would learn something else. To train without them, "
                "delete that list."
            )
        return {key: value for key, value in entries.items() if key != UNSUPPORTED_KEY}

    def __post_init__(self) -> None:
        if not self.model_id_or_path:
            raise UserError(
                "model_id_or_path is missing. Give a model folder or a Hugging Face id."
            )
        if not self.run_dir:
            raise UserError("run_dir is missing. Give a folder for the run's output.")
        if not self.data.data and not self.data.instruct_data:
            raise UserError("No training data. Set data.instruct_data or data.data.")
        if self.max_steps and self.num_epochs:
            raise UserError("max_steps and num_epochs are both set. Keep one.")
        if self.no_eval is False and not self.data.has_eval:
            raise UserError(
                "no_eval: false needs data.eval_instruct_data, data.eval_data "
                "or data.eval_fraction."
            )
        if self.quantize and not self.lora.enable:
            raise UserError("quantize freezes the weights, so it needs lora.enable: true.")
        if self.router_aux_loss_coef and self.lora.enable:
            raise UserError(
                "router_aux_loss_coef needs lora.enable: false, since LoRA leaves the routers "
                "frozen. Remove it."
            )
        trains_embeddings = self.lora.train_embeddings or not self.lora.enable
        for key in ("embedding_lr", "embedding_weight_decay"):
            if getattr(self.optim, key) is not None and not trains_embeddings:
                raise UserError(f"optim.{key} needs lora.train_embeddings: new, or true.")
        if self.offload_activations and not self.checkpoint:
            raise UserError(
                "offload_activations moves what checkpointing keeps, so it needs checkpoint: true."
            )
        if self.early_stopping and not (self.evaluates and self.eval_freq > 0):
            raise UserError(
                "early_stopping counts evaluations, so it needs eval_freq and evaluation data."
            )
        if self.metrics and self.objective.has_pairs:
            raise UserError(
                f"metrics does not go with objective.kind: {self.objective.kind}, whose records "
                "have no one right answer. Remove it."
            )
        self._check_columns()
        if self.objective.generates:
            self._check_sampled_answers()
        if self.init_from_step not in (None, "last") and not self.init_from:
            raise UserError("init_from_step needs init_from.")
        if not all(self.sample_prompts):
            raise UserError("sample_prompts holds an empty prompt. Remove it.")

    def _check_columns(self) -> None:
        kind = self.objective.kind
        unread = ("completion", "text") if self.objective.has_pairs else ("chosen", "rejected")
        trains_prompts = self.data.train_on_prompts and kind != "orpo"
        if self.objective.has_pairs and (self.data.completion or trains_prompts):
            key = "completion" if self.data.completion else "train_on_prompts"
            raise UserError(
                f"data.{key} does not go with objective.kind: {kind}, which compares a chosen "
                "and a rejected answer. Remove it."
            )
        for name in unread:
            if name in self.data.columns:
                raise UserError(
                    f"data.columns.{name} is not read with objective.kind: {kind}. "
                    "Only dpo, simpo and orpo read chosen and rejected answers, and no others."
                )

    def _check_sampled_answers(self) -> None:
        objective = self.objective
        if not self.records_per_step:  # there are no steps of packs, whatever else is set
            object.__setattr__(self, "left_out", self.left_out | {"records_per_step"})
        if self.data.train_on_prompts:
            raise UserError(
                f"data.train_on_prompts does not go with {objective.generating_key}, which trains "
                "only on the answers that it samples. Remove it."
            )
        if "text" in self.data.columns:
            raise UserError(
                f"data.columns.text does not go with {objective.generating_key}, which answers "
                "prompts. Set data.columns.prompt instead."
            )
        if self.data.too_long == "truncate":
            raise UserError(
                f"data.too_long: truncate does not go with {objective.generating_key}, since a "
                "prompt without its end can't be answered. Set it to skip."
            )
        if objective.kind == "grpo" and objective.beta and not self.lora.enable:
            raise UserError(
                "objective.beta does not go with lora.enable: false, since its KL term would need "
                "a second copy of the model. Remove one of them."
            )
        compares_texts = set(TEXT_METRICS) & {*objective.rewards, *self.metrics}
        if objective.answer_regex and not compares_texts:
            raise UserError(
                "objective.answer_regex is for built-in rewards such as exact_match, and there is "
                "none. Remove it, or add --objective.answer_regex null to the command."
            )

    @property
    def functions(self) -> list[tuple[str, str]]:
        """All of the user's own functions, each after the key that names it."""
        named = [("data.map", self.data.map)] if self.data.map else []
        named += [("metrics", name) for name in self.metrics if is_function(name)]
        return named + self.objective.functions

    @property
    def evaluates(self) -> bool:
        return self.data.has_eval and not self.no_eval

    @property
    def objective_settings(self) -> dict[str, Any]:
        """The keys that change what the objective learns, as a run's identity records them."""
        objective = self.objective
        settings = {
            "objective.beta": objective.beta,
            "objective.margin": objective.margin,
            "objective.label_smoothing": objective.label_smoothing,
            "objective.sft_weight": objective.supervised_weight,
            # A preference pair's tokens don't show it, as a conversation's do.
            "data.train_on_prompts": objective.has_pairs and bool(self.data.train_on_prompts),
            "objective.temperature": objective.temperature,
            "objective.quantize_teacher": objective.quantize_teacher,
        }
        if not objective.generates:
            return settings
        # A function goes by its bare name, so that its file may move, or be fixed after a failure.
        return settings | {
            "objective.group_size": objective.group_size,
            "objective.max_tokens": objective.max_tokens,
            "objective.rewards": list(map(short_name, objective.rewards)),
            "objective.reward_weights": objective.reward_weights,
            "objective.answer_regex": objective.answer_regex,
            "objective.scale_rewards": objective.scale_rewards,
            "objective.tools": list(map(short_name, objective.tools)),
            "objective.environment": objective.environment and short_name(objective.environment),
            "objective.max_turns": objective.max_turns,
        }

    @property
    def longest_sample(self) -> int:
        """The most tokens in a sample. seq_len does not count an answer that is sampled."""
        return self.seq_len + (self.objective.max_tokens if self.objective.generates else 0)

    @property
    def pack_size(self) -> int:
        answers = 2 if self.objective.has_pairs else 1
        return self.batch_size * self.longest_sample * answers


def with_values(section: Any, values: dict[str, Any]) -> Any:
    """Returns a config, or a section of one, with these values for its dotted keys."""
    changes = {key: value for key, value in values.items() if "." not in key}
    for name in {key.partition(".")[0] for key in values if "." in key}:
        prefix = f"{name}."
        inner = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
        changes[name] = with_values(getattr(section, name), inner)
    return replace(section, **changes)


def keys(section: Any = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every dotted key, with its type."""
    for entry in fields(section):
        if is_dataclass(entry.type):
            yield from keys(entry.type, f"{prefix}{entry.name}.")
        elif entry.metadata.get("cmd", True):
            yield prefix + entry.name, entry.type


def dotted(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a saved config's values with their dotted keys."""
    for name, value in section.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
