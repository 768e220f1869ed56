"""Everything that rank 0 checks and decides before the model is loaded."""

import os
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from finetune.autoconfig.defaults import data_with_defaults, with_init_from_settings
from finetune.autoconfig.init_from import fitted_to_init_from
from finetune.backends.runtime import Runtime
from finetune.config.parsing import with_recorded_values
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import statistics
from finetune.data.items import constant_system_prompt
from finetune.errors import BadData, log, need
from finetune.evaluation.answers import AnswerParser
from finetune.evaluation.classifier import labels_in
from finetune.evaluation.metrics import Metric, open_metrics
from finetune.evaluation.rewards import REWARD
from finetune.evaluation.trained_rows import trained_before
from finetune.inference.generator import stop_tokens
from finetune.inference.sampler import Vocabulary
from finetune.objectives.objective import Objective
from finetune.parallel.layout import Layout
from finetune.planning.images import ImageLoad
from finetune.planning.planner import blueprint_for, make_plan
from finetune.planning.validation import (
    check_images,
    refuse_images,
    refuse_what_cannot_run,
    require_positions,
)
from finetune.planning.workload import fit_to_data, remarks
from finetune.run.folder import RunFolder
from finetune.run.trackers import require_clients
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.opening import open_codec, read_template
from finetune.training.announcement import announce, announce_correction
from finetune.training.balancing import with_balancing_coefficient
from finetune.training.evaluator import sample_prompts
from finetune.training.init_from import InitFrom
from finetune.training.job import Job, RunFiles
from finetune.training.steps import StepSource
from finetune.training.token_rows import rows_to_begin, rows_to_resume
from finetune.training.validation import HeldOut, ScorePlan
from finetune.weights import opening
from finetune.weights.base import BaseModel
from finetune.weights.lineage import before_extension
from finetune.weights.merge import AdapterInfo
from finetune.weights.processor_files import processor_digest
from finetune.weights.record import (
    BaseRecord,
    at_recorded_commit,
    config_changes,
    record_of,
    tokenizer_changes,
)
from model.blueprint import Blueprint
from model.rows import Rows

if TYPE_CHECKING:
    from finetune.weights.vision import VisionFiles

_SPARE_TOKENS = 64  # a tokenizer may have a few that its model lacks, such as for images


class Preflight:
    """Prepares the job. Every rank has one, but only rank 0's opens any file."""

    def __init__(
        self, config: Config, runtime: Runtime, open_base: Callable[[str], BaseModel] | None
    ) -> None:
        self.config = config
        self.runtime = runtime
        self.open_base = open_base
        self._modules: dict[str, ModuleType] = {}  # the user's files that have run

    def prepare_job(self, objective: Objective, source: StepSource) -> Job:
        """Checks the config, tokenizes the data, plans the memory, and then downloads weights."""
        if self.folder.has_results:
            self.config = with_recorded_values(self.config, self.folder.record)
        else:
            self.config = with_init_from_settings(self.config)
        runtime = self.runtime
        require_clients(self.config)
        generates = self.config.objective.generates
        taken = [REWARD] if generates else []
        metrics_given = open_metrics(self.config.metrics, "metrics", self._modules, taken)
        base = self.base
        layout = Layout.of(self.config, runtime.world)
        dtype = self._check_model(objective, layout)
        self.config = with_balancing_coefficient(self.config, base)
        # This precedes reading the tokenizer, so that a later edit to it is noticed.
        record = record_of(base, self.config.model_id_or_path, self.config.tokenizer)

        try:
            data = self._prepare_data(layout)
        except BadData:
            self.folder.check({}, self.base_changes())  # an edited tokenizer may be the cause
            raise
        config = self.config = data.config
        refuse_what_cannot_run(config, layout, base.backbone, runtime.backend)  # at its seq_len
        refuse_images(data, layout, runtime.backend)
        stops = stop_tokens(base.files, self.codec)
        if data.has_images:
            vision = self.vision.vision  # which proves that the model takes images
            check_images(data, vision, self.codec, objective)
            if generates:  # An answer that continues after an image's token can't be trained on.
                stops.add(vision.rules.placeholder)

        # Report whether the run fits before a long download, from the config alone if need be.
        rows = None if base.files.needs_download else self._choose_embedding_rows(data)
        blueprint = blueprint_for(config, base, dtype, rows)
        prompts = sample_prompts(data, self.codec, base)
        packs_per_step = layout.data * config.num_microbatches
        stats = statistics(data, packs_per_step)
        capacity = runtime.capacity()
        images = ImageLoad.of(data, base, dtype, self.vision.vision) if data.has_images else None
        estimate = make_plan(config, blueprint, layout, runtime.backend, capacity, images=images)
        longest = source.longest_sample
        workload = fit_to_data(data, estimate, capacity, objective, longest_sample=longest)
        stats["warnings"] += remarks(data, estimate, workload)
        announce(config, base, data, stats, workload, capacity)
        self.held_out = self._open_held_out(data, metrics_given)
        scoring = ScorePlan()
        if not generates:  # or the source scores answers of its own
            scoring = self.held_out.plan_scoring(workload, objective.is_cross_entropy)
        source.prepare(data, self.files, packs_per_step)

        base.check_weights()  # downloads a hub model's weights, so the plan is made again
        self.component_identity = {"objective": objective.name, "step source": source.name}
        self.component_identity |= objective.download()
        if data.has_images:
            self.component_identity |= self.vision.identity()
        if rows is None:
            rows = self._choose_embedding_rows(data)
        blueprint = blueprint_for(config, base, dtype, rows)
        plan = make_plan(config, blueprint, layout, runtime.backend, capacity, images=images)
        announced = workload.plan
        if plan.sizes == estimate.sizes:
            workload = replace(workload, plan=replace(announced, blueprint=blueprint))
        else:
            workload = fit_to_data(data, plan, capacity, objective, longest_sample=longest)
        announce_correction(config, announced, workload.plan, capacity)
        return Job(
            workload=workload,
            data=data,
            packs_per_step=packs_per_step,
            stats=stats,
            adapter_info=self._adapter_info(blueprint, record, data),
            prompts=[tokens for _, tokens in prompts],
            prompt_texts=[text for text, _ in prompts],
            vocabulary=Vocabulary(stops, self.codec.size),
            scoring=scoring,
        )

    def _check_model(self, objective: Objective, layout: Layout) -> torch.dtype:
        """Makes the checks that need neither the data nor a download, and returns the dtype."""
        refuse_what_cannot_run(self.config, layout, self.base.backbone, self.runtime.backend)
        if self.config.quantize == "nf4":
            need("torchao", "quantize: nf4", "nf4")
        dtype = self.runtime.dtype(self.config.dtype)
        if self.base.files.needs_download:
            self.folder.check({}, self.base_changes())
        else:
            self.base.check_weights()  # local files take only moments
        if not self.folder.has_results:
            _ = self.init_from  # finding it checks it
        objective.check(self.config, self.base)
        return dtype

    def _prepare_data(self, layout: Layout) -> Dataset:
        vocab_size = self.base.backbone.vocab_size
        if self.codec.size > vocab_size + _SPARE_TOKENS:
            log.warning(
                f"The tokenizer has {self.codec.size:,} tokens, and the model {vocab_size:,}."
            )
        if self.folder.has_results:
            record = self.folder.record
            data = Dataset.prepare(
                self.config,
                self.codec,
                stored=record["identity"],
                # After a divergence, the user may have fixed the data where it lies.
                recorded=() if self.folder.is_stuck else record.get("data_files", ()),
            )
        else:
            backend = self.runtime.backend
            data = data_with_defaults(
                self.config, self.base, self.codec, layout.data, backend=backend
            )
        data.check(self.base.files, vocab_size)
        require_positions(data, self.base.backbone)
        return data

    def _choose_embedding_rows(self, data: Dataset) -> Rows:
        """Returns the embedding rows to train, and completes the config. It reads the weights."""
        if self.folder.has_results:
            stored = self.folder.record.get("identity", {})
            self.config, rows = rows_to_resume(self.config, self.base, stored)
        else:
            inherited = self.init_from.rows() if self.init_from else Rows()
            self.config, rows = rows_to_begin(self.config, self.base, data, inherited)
        data.config = self.config
        return rows

    def _open_held_out(self, data: Dataset, metrics_given: list[Metric]) -> HeldOut:
        earlier = []
        if data.evaluation and self.config.init_from:
            recorded = self.folder.record.get("started_from")
            start = Path(recorded["path"]) if recorded else None
            if not self.folder.has_results and self.init_from:
                start = self.init_from.place.absolute()
            earlier = trained_before(start, self.base.files, self.codec)
        parser = AnswerParser(self.codec)
        labels = []
        if not self.config.objective.generates:
            labels = labels_in(data.train, parser, self.base.backbone)
        if labels:
            log.info(f"The answers are {len(labels)} classes, so this is a classifier.")
        is_extended = before_extension(self.base) is not None
        held_out = HeldOut(data, parser, earlier, labels, metrics_given, is_extended)
        held_out.log_trained_records()
        return held_out

    def _adapter_info(self, blueprint: Blueprint, record: BaseRecord, data: Dataset) -> AdapterInfo:
        return AdapterInfo(
            base=self.base.files.name,
            fingerprint=self.base.fingerprint,
            scaling=blueprint.lora.scaling if blueprint.lora else None,
            dropout=blueprint.lora.dropout if blueprint.lora else self.config.lora.dropout,
            quantize=self.config.quantize,
            trained_rows=blueprint.trained_rows.bounds,
            chat_template=self.template,
            stop_token=self.codec.stop_token,
            backbone=self.base.backbone_name,
            tokenizer=self.config.tokenizer,
            chat_template_kwargs=self.config.chat_template_kwargs,
            base_record=record,
            system_prompt=constant_system_prompt(data.train),
            table_changes=self.base.table_changes,
            processor_kwargs=self.config.processor_kwargs,
            has_tower=self.base.backbone.has_tower,
            processor_digest=processor_digest(self.base.files) if data.has_images else None,
            tower_fingerprint=self.vision.fingerprint if data.has_images else None,
        )

    def base_changes(self) -> list[str]:
        stored = self.folder.base_record
        if stored is None:
            return []
        in_tokenizer = tokenizer_changes(
            stored, self.base.files, self.config.tokenizer, bool(self.template)
        )
        return config_changes(stored, self.base) + in_tokenizer

    @property
    def files(self) -> RunFiles:
        return RunFiles(self.folder, self.base, self.codec, self.held_out, self._modules)

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.config.run_dir))

    @cached_property
    def base(self) -> BaseModel:
        """Opens the base model. A resumed run gets the commit and format that it began with."""
        stored = self.folder.base_record
        stored_name = self.folder.record.get("model")
        model = at_recorded_commit(self.config.model_id_or_path, stored_name, stored)
        if self.open_base:
            return self.open_base(model)
        base = opening.open_for(self.config, model, stored["format"] if stored else None)
        if self.folder.has_results:
            if self.folder.record.get("has_tower"):
                base = base.with_tower()
            return base.with_embeddings(self.folder.record.get("table_changes", {}))
        return fitted_to_init_from(self.config, base)

    @cached_property
    def codec(self) -> Codec:
        return open_codec(
            self.base.files,
            self.template,
            self.today,
            template_kwargs=self.config.chat_template_kwargs,
            tokenizer=self.config.tokenizer,
            has_begun=self.folder.has_results,
            processor_kwargs=self.config.processor_kwargs,
        )

    @cached_property
    def vision(self) -> "VisionFiles":
        return opening.open_vision(self.base, self.config.processor_kwargs)

    @cached_property
    def template(self) -> str | None:
        name = self.config.chat_template
        if not name:
            return None
        record = self.folder.record
        is_as_before = self.folder.has_results and record["config"].get("chat_template") == name
        # A hub model's template may have changed since. os.path takes a name of any length.
        if is_as_before and record.get("chat_template") and not os.path.exists(name):
            return record["chat_template"]
        return read_template(name)

    @cached_property
    def today(self) -> date:
        return self.folder.today

    @cached_property
    def init_from(self) -> InitFrom | None:
        return InitFrom.find(self.config, self.folder, self.base, self.template)
