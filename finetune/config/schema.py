"""Every config key, with its default and its bounds."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from simple_parsing.helpers import FrozenSerializable, field

from finetune.errors import UserError, brief, nearest
from model.args import LoraArgs
from model.native.projections import PROJECTIONS, TARGET_NAMES

COLUMNS = (
    "messages",
    "tools",
    "system",
    "prompt",
    "input",
    "completion",
    "text",
    "role",
    "content",
)

Sources = str | list[Any]


def key(
    default: Any, low: float | None = None, high: float | None = None, above: float | None = None
) -> Any:
    """A key whose value config_file has already checked against its type and these bounds."""
    options: dict[str, Any] = (
        {"default_factory": default} if callable(default) else {"default": default}
    )
    return field(
        **options, decoding_fn=lambda value: value, metadata={"bounds": (low, high, above)}
    )


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@dataclass(frozen=True)
class InstructConfig(FrozenSerializable):
    shuffle: bool = True
    dynamic_chunk_fn_call: bool = True


@dataclass(frozen=True)
class DataConfig(FrozenSerializable):
    data: Sources = key("")
    shuffle: bool = False
    instruct_data: Sources = key("")
    eval_instruct_data: Sources = key("")
    eval_data: Sources = key("")
    eval_fraction: float = key(0.0, low=0, high=0.9)
    instruct: InstructConfig = field(default_factory=InstructConfig)
    columns: dict[str, str] = key(dict)
    on_error: Literal["stop", "skip"] = key("stop")
    too_long: Literal["truncate", "skip", "stop"] = key("truncate")

    def __post_init__(self) -> None:
        for name in self.columns:
            _require(
                name in COLUMNS,
                f"data.columns.{brief(name)} is not a field. {nearest(name, COLUMNS)}",
            )

    @property
    def has_eval(self) -> bool:
        return bool(self.eval_instruct_data or self.eval_data or self.eval_fraction)


@dataclass(frozen=True)
class OptimConfig(FrozenSerializable):
    lr: float = key(1e-4, low=0)
    weight_decay: float = key(0.1, low=0)
    pct_start: float = key(0.05, low=0, high=1)
    schedule: Literal["onecycle", "cosine", "linear", "constant"] = key("onecycle")


@dataclass(frozen=True)
class LoraConfig(FrozenSerializable):
    enable: bool = True
    rank: int = key(16, low=1, high=2**14)
    scaling: float | None = key(None, above=0)
    alpha: float | None = key(None, above=0)
    dropout: float = key(0.0, low=0, high=0.99)
    targets: list[str] | str = key(lambda: list(PROJECTIONS))
    rslora: bool = False
    dora: bool = False
    train_embeddings: bool | Literal["new"] = key(False)

    def __post_init__(self) -> None:
        _require(
            not (self.scaling and self.alpha),
            "lora.scaling and lora.alpha say the same thing. Keep one.",
        )
        _require(
            self.alpha or not self.rslora,
            "lora.rslora divides lora.alpha by sqrt(rank). Set lora.alpha.",
        )
        _require(self.args.targets, f"lora.targets is empty. Choose from {' '.join(PROJECTIONS)}.")
        for name in ("dora", "train_embeddings"):
            _require(
                self.enable or not getattr(self, name), f"lora.{name} needs lora.enable: true."
            )

    @property
    def args(self) -> LoraArgs:
        names = (
            self.targets.replace(",", " ").split()
            if isinstance(self.targets, str)
            else self.targets
        )
        for name in names:
            _require(
                name in TARGET_NAMES,
                f"lora.targets: {brief(name)} is unknown. {nearest(name, TARGET_NAMES)}",
            )
        targets = tuple(
            ours for ours in PROJECTIONS if any(ours in TARGET_NAMES[name] for name in names)
        )
        divisor = math.sqrt(self.rank) if self.rslora else self.rank
        scaling = self.alpha / divisor if self.alpha else self.scaling or 2.0
        return LoraArgs(self.rank, scaling, self.dropout, self.dora, targets)


@dataclass(frozen=True)
class ParallelConfig(FrozenSerializable):
    replicate: int = key(1, low=1)
    tensor: int = key(1, low=1)
    pipeline: int = key(1, low=1)
    context: int = key(1, low=1)
    pipeline_schedule: Literal["1f1b", "interleaved"] = key("1f1b")
    reshard: bool | Literal["auto"] = key("auto")


@dataclass(frozen=True)
class WandbConfig(FrozenSerializable):
    project: str | None = key(None)
    run_name: str | None = key(None)
    offline: bool = False
    key: str | None = field(default=None, repr=False, to_dict=False)


@dataclass(frozen=True)
class MlflowConfig(FrozenSerializable):
    tracking_uri: str | None = key(None)
    experiment_name: str | None = key(None)

    def __post_init__(self) -> None:
        _require(
            self.experiment_name or not self.tracking_uri,
            "mlflow.tracking_uri needs mlflow.experiment_name.",
        )


@dataclass(frozen=True)
class Config(FrozenSerializable):
    model_id_or_path: str = ""
    run_dir: str = ""
    data: DataConfig = field(default_factory=DataConfig)
    chat_template: str | None = key(None)

    seq_len: int = key(2048, low=2, high=2**24)
    batch_size: int = key(1, low=1, high=2**16)
    num_microbatches: int = key(1, low=1, high=2**16)
    max_steps: int | None = key(None, low=1, high=10**8)
    num_epochs: int | None = key(None, low=1, high=10**4)
    max_norm: float = key(1.0, above=0)
    seed: int = key(0, low=0, high=2**63 - 1)
    optim: OptimConfig = field(default_factory=OptimConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)

    device: Literal["auto", "cpu", "cuda", "neuron", "xla"] = key("auto")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = key("auto")
    quantize: Literal["int8", "nf4"] | None = key(None)
    compile: bool | Literal["auto"] = key("auto")
    checkpoint: bool | int | Literal["auto"] = key(True, low=0)
    share_prefixes: bool = True
    static_shapes: bool = False
    parallel: ParallelConfig = field(default_factory=ParallelConfig)

    ckpt_freq: int = 0
    no_ckpt: bool = False
    save_adapters: bool = True
    num_ckpt_keep: int | None = key(3, low=1)
    no_eval: bool | None = key(None)
    eval_freq: int = 0
    log_freq: int = 1
    sample_prompts: list[str] = key(list)
    sample_max_tokens: int = key(64, low=1, high=2**16)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    mlflow: MlflowConfig = field(default_factory=MlflowConfig)
    world_size: int | None = field(default=None, to_dict=False)

    def __post_init__(self) -> None:
        _require(
            self.model_id_or_path,
            "model_id_or_path is missing. Give a model folder or a Hugging Face id.",
        )
        _require(self.run_dir, "run_dir is missing. Give a folder for the run's output.")
        _require(
            self.data.data or self.data.instruct_data,
            "No training data. Set data.instruct_data or data.data.",
        )
        _require(
            not (self.max_steps and self.num_epochs),
            "max_steps and num_epochs are both set. Keep one.",
        )
        _require(
            self.no_eval is not False or self.data.has_eval,
            "no_eval: false needs data.eval_instruct_data, data.eval_data or data.eval_fraction.",
        )
        _require(
            self.lora.enable or not self.quantize,
            "quantize freezes the weights, so it needs lora.enable: true.",
        )
        _require(all(self.sample_prompts), "sample_prompts holds an empty prompt. Remove it.")

    @property
    def evaluates(self) -> bool:
        """As in mistral-finetune, data.eval_instruct_data alone does not turn evaluation on."""
        return (
            bool(self.data.eval_data or self.data.eval_fraction)
            if self.no_eval is None
            else not self.no_eval
        )

    @property
    def pack_size(self) -> int:
        return self.batch_size * self.seq_len
