"""Everything that rank 0 checks and decides before the first weight is read."""

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from finetune.backends.runtime import Runtime
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.statistics import statistics, summary_lines
from finetune.errors import UserError, log, need
from finetune.files import require_space
from finetune.inference.generation import stop_tokens
from finetune.inference.generator import prompt_tokens
from finetune.parallel.layout import Layout
from finetune.parallel.loading import warn_of_untrained_tokens
from finetune.planning.memory import GIB, Plan, advice, make_plan
from finetune.run.checkpoint import checkpoint_bytes
from finetune.run.folder import RunFolder, settings_that_matter
from finetune.run.trackers import require_clients
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Message
from finetune.tokenizer.opening import open_codec, read_template
from finetune.weights import state
from finetune.weights.base import BaseModel
from finetune.weights.formats.mistral import serving_warning
from finetune.weights.merge import AdapterInfo
from model.blueprint import Blueprint


@dataclass(frozen=True)
class Job:
    """What every rank needs. The other ranks read neither the model nor the data files."""

    plan: Plan
    data: Dataset
    steps: int
    recipe: AdapterInfo
    run_id: str
    prompts: list[list[int]]
    stop_tokens: set[int]
    resume: tuple[Path, dict[str, Any]] | None
    finished: bool


def blueprint_for(config: Config, base: BaseModel, dtype: torch.dtype) -> Blueprint:
    rows = {True: range(base.args.vocab_size), "new": base.new_tokens}.get(
        config.lora.train_embeddings, range(0)
    )
    if config.lora.train_embeddings and not rows:
        raise UserError(
            f"lora.train_embeddings: new needs a model from utils.extend_model_vocab, and {base.files.name} is not "
            "one. Use true to train every row."
        )
    return Blueprint(
        base.args, dtype, config.lora.args if config.lora.enable else None, rows, config.quantize
    )


def _architecture(base: BaseModel) -> str:
    """A digest of the arguments that a later release with more of them computes alike."""
    args = base.args
    facts = (
        args.n_heads,
        args.n_kv_heads,
        args.norm_eps,
        [args.window(layer) for layer in range(args.n_layers)],
    )
    rope = {name: asdict(args.rope)[name] for name in ("theta", "kind", "factor")}
    return hashlib.sha256(repr((facts, rope, args.activation)).encode()).hexdigest()[:12]


class Preflight:
    def __init__(self, config: Config, runtime: Runtime) -> None:
        self.config, self.runtime = config, runtime
        self.folder = RunFolder(Path(config.run_dir))
        self.base: BaseModel
        self.codec: Codec

    def run(self, config_file: Path | None) -> Job:
        config, runtime, folder = self.config, self.runtime, self.folder
        require_clients(config)
        if config.quantize == "nf4":
            need("torchao", "quantize: nf4", "torchao")
        self.base = base = BaseModel.open(config.model_id_or_path)
        layout = Layout.of(config, runtime.world)
        layout.check(config, base.args, runtime.name)
        blueprint = blueprint_for(config, base, runtime.dtype(config.dtype))
        if not base.files.on_hub:
            _ = base.tensors  # a local checkpoint is checked in moments, so before the data

        today, template = (
            folder.today,
            read_template(config.chat_template) if config.chat_template else None,
        )
        self.codec = codec = open_codec(base.files, template, today)
        if codec.size > base.args.vocab_size + 64:
            log.warning(
                f"The tokenizer has {codec.size:,} tokens, and the model {base.args.vocab_size:,}."
            )
        data = Dataset.prepare(config, codec)
        data.check(base.files, base.args.vocab_size)
        prompts = [
            prompt_tokens(codec, [Message("user", prompt)]) for prompt in config.sample_prompts
        ]
        stats = statistics(data, layout.data * config.num_microbatches)
        self._announce(data, stats, blueprint, layout)

        blueprint = replace(
            blueprint, stored_as={name: lazy.dtype for name, lazy in base.tensors.items()}
        )
        identity = (
            settings_that_matter(config, stats["steps"], stats["packs_per_step"]) | data.identity()
        )
        identity |= {"model weights": base.fingerprint, "model config": _architecture(base)}
        folder.check(identity)
        finished = bool(folder.saved.get("finished") and config.no_ckpt)
        resume = None if finished or not runtime.results_are_real else folder.newest_checkpoint()
        finished = finished or (resume is not None and resume[1]["step"] == stats["steps"])
        if not finished:
            warn_of_untrained_tokens(
                base,
                data.special_used(),
                blueprint.trained_rows if blueprint.lora else range(2**31),
            )
            self._check_space(blueprint, stats["steps"])
        if not finished and runtime.results_are_real:
            trainable, total = blueprint.counts()
            facts = {
                "model": base.files.name,
                "trainable": trainable,
                "total": total,
                "identity": identity,
                "data": stats,
            }
            folder.begin(config, config_file, today, facts)
        lora = blueprint.lora
        recipe = AdapterInfo(
            base.files.name, base.fingerprint, lora.scaling if lora else None, config.lora.dropout, config.quantize,
            blueprint.trained_rows.start, template, codec.stop_token,
        )  # fmt: skip
        plan = make_plan(config, blueprint, layout, runtime.name, runtime.capacity())
        stop = stop_tokens(base.files, codec)
        return Job(
            plan,
            data,
            stats["steps"],
            recipe,
            folder.saved.get("id", ""),
            prompts,
            stop,
            resume,
            finished,
        )

    def _announce(
        self, data: Dataset, stats: dict[str, Any], blueprint: Blueprint, layout: Layout
    ) -> None:
        config, runtime, lora = self.config, self.runtime, blueprint.lora
        trainable, total = blueprint.counts()
        log.info(
            f"{self.base.files.name}: {trainable:,} trainable of {total:,} parameters ({trainable / total:.2%})"
        )
        for line in summary_lines(stats):
            log.info(line)
        capacity = runtime.capacity()
        plan = make_plan(config, blueprint, layout, runtime.name, capacity)
        axes = "" if layout == Layout(layout.world) else f" ({layout})"
        log.info(
            f"{stats['steps']:,} steps of up to {stats['packs_per_step'] * config.pack_size:,} tokens on "
            f"{layout.world} {runtime.name} rank(s){axes} in {str(blueprint.dtype).removeprefix('torch.')}; "
            f"{plan.recomputed_blocks} blocks recomputed; about {plan.total / GIB:.1f} GiB a rank"
        )
        warnings = list(stats["warnings"])
        if not plan.fits(capacity):
            warnings.append(
                f"A rank has {capacity / GIB:.1f} GiB, which may not be enough. {advice(config, plan, capacity)}"
            )
        if lora and config.save_adapters and not config.no_ckpt:
            warnings.append(
                serving_warning(
                    self.base,
                    lora.scaling,
                    not (lora.dora or blueprint.trained_rows or config.quantize),
                )
            )
        warnings += data.skipped()
        for warning in filter(None, warnings):
            log.warning(warning)

    def _check_space(self, blueprint: Blueprint, steps: int) -> None:
        config = self.config
        saves = -(-steps // config.ckpt_freq) if config.ckpt_freq > 0 else 1
        # Beside those kept: the best one, and the one being written.
        at_once = min(saves, (config.num_ckpt_keep or saves) + 1 + config.evaluates)
        to_come = (
            0 if config.no_ckpt else max(at_once - len(state.checkpoints(self.folder.path)), 1)
        )
        size = to_come * checkpoint_bytes(config, blueprint, self.base) + 2**16
        require_space(self.folder.path, size, f"this run, with {to_come} checkpoint(s) to come,")
