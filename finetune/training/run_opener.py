"""Begins a run in its folder, or checks that a job may resume the run that is there."""

import hashlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from finetune.checkpoint import format, history
from finetune.checkpoint.format import RunRecord
from finetune.checkpoint.locating import STEPS_KEY
from finetune.data.cache import TokenCache
from finetune.data.checks import data_files, skipped_records
from finetune.data.dataset import Dataset
from finetune.errors import DifferentRun, UserError, log
from finetune.io.image_sources import public_name
from finetune.io.user_functions import code_digest, remember, short_name
from finetune.run.changes import settings_that_matter
from finetune.run.folder import RunFolder
from finetune.run.saving import checkpoint_bytes, require_room_for_checkpoints
from finetune.training.announcement import announce_extension
from finetune.training.init_from import InitFrom
from finetune.training.job import Job, Start
from finetune.training.preflight import Preflight
from finetune.training.stopping import has_stalled
from finetune.training.token_rows import ROWS_KEY
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo, Trained, merged
from finetune.weights.tensors import Lazy, Tensors
from model.blueprint import Blueprint


class RunOpener:
    """Opens the run of a prepared job, and holds the tensors that it takes from init_from.

    Every rank has one, but only rank 0 calls its methods.
    """

    def __init__(self, preflight: Preflight, job: Job) -> None:
        self.preflight = preflight
        self.job = job
        self.config = job.data.config
        self.starting_tensors: Tensors | None = None  # unless the run resumes
        self.frozen: Tensors = {}  # what the run keeps, and does not train

    @property
    def folder(self) -> RunFolder:
        return self.preflight.folder

    @property
    def base(self) -> BaseModel:
        return self.preflight.base

    def open(self, config_file: Path | None) -> Start:
        """Begins a run in the folder, or finds where the one that is there left off."""
        folder, job = self.folder, self.job
        identity = self._identity()
        try:
            folder.check(identity, self.preflight.base_changes())
        except DifferentRun:
            folder.check(identity, self.preflight.base_changes() + self._edited_images(job.data))
            raise
        folder.fetch_from_mirror()
        for key, name in self.config.functions:
            remember(folder.path, name, key)
        old_steps = folder.record.get("identity", {}).get(STEPS_KEY, job.steps)
        if self.config.no_ckpt and folder.record.get("finished") and old_steps == job.steps:
            last_step = folder.record.get("last_step", job.steps)
            return Start(folder.record["id"], None, finished=last_step)
        blueprint = job.plan.blueprint
        resume = folder.newest_checkpoint()
        evaluations = history.evaluations_until(folder.path, resume.progress) if resume else []
        edited_at = self._step_of_last_edit(resume.progress.step) if resume else 0
        if edited_at:  # Earlier rewards can't be compared with those to come.
            evaluations = [each for each in evaluations if each.step > edited_at]
        if resume is None:
            if self.preflight.init_from:
                self._start_from(self.preflight.init_from, blueprint)
        else:
            if self.config.init_from:
                saved = format.read_tensors(resume.path, "weights")
                self._freeze({key: saved[key] for key in saved if key not in blueprint.trainable})
            step = resume.progress.step
            is_over = step == job.steps or has_stalled(self.config, evaluations)
            if is_over and not resume.progress.evaluation_owed:
                if old_steps < job.steps:
                    log.warning("The run stopped early. To extend it, raise early_stopping too.")
                return Start(folder.record["id"], resume, finished=step)
            folder.require_optimizer_state(resume)
            if old_steps < job.steps:
                announce_extension(self.config, step, old_steps, job.steps)

        size = checkpoint_bytes(self.config, blueprint, self.base)
        require_room_for_checkpoints(self.config, folder.path, job.steps, size)
        setup = self._run_record(identity)
        if edited_at:
            setup["edited_at"] = edited_at
        if resume is None and self.preflight.init_from:
            setup["started_from"] = self.preflight.init_from.started_from()
        folder.begin(self.config, config_file, self.preflight.today, setup)
        return Start(folder.record["id"], resume, evaluations=evaluations)

    def _identity(self) -> dict[str, Any]:
        """Returns all that must be the same for a run to resume."""
        job = self.job
        template = "the model's own"
        if self.preflight.template is not None:
            digest = hashlib.sha256(self.preflight.template.encode()).hexdigest()
            template = f"the text with digest {digest[:12]}"
        return {
            **settings_that_matter(self.config, job.steps, job.packs_per_step),
            **self.preflight.component_identity,
            ROWS_KEY: job.plan.blueprint.trained_rows.bounds,
            **job.data.identity(),
            "chat_template": template,
            "backbone": self.base.backbone_name,
            "model weights": self.base.fingerprint,
            "model config": self.base.architecture,
        }

    def _run_record(self, identity: dict[str, Any]) -> RunRecord:
        job = self.job
        trainable, total = self.base.counts(job.plan.blueprint)
        assert job.adapter_info.base_record
        setup: RunRecord = {
            "model": self.base.files.name,
            "base": job.adapter_info.base_record,
            "table_changes": self.base.table_changes,
            "has_tower": self.base.backbone.has_tower,
            "chat_template": self.preflight.template,
            "trainable": trainable,
            "total": total,
            "ranks": self.preflight.runtime.world,
            "identity": identity,
            "data": job.stats,
            "data_files": data_files(job.data.sources),
            "skipped_records": skipped_records(job.data.sources),
        }
        if job.data.has_images:
            setup["token_caches"] = [cache.key for _, cache in job.data.sources]
        if digests := self._function_digests():
            setup["functions"] = digests
        if labels := self.preflight.held_out.labels:
            setup["classes"] = [asdict(label) for label in labels]
        return setup

    def _function_digests(self) -> dict[str, str]:
        functions = self.config.objective.functions
        return {f"{short_name(name)} ({key})": code_digest(name, key) for key, name in functions}

    def _step_of_last_edit(self, step: int) -> int:
        """Returns the step after which a reward's or a tool's code last changed, or 0."""
        earlier = self.folder.record.get("functions", {})
        digests = self._function_digests()
        edited = [name for name in digests if earlier.get(name) not in (None, digests[name])]
        if not edited:
            return self.folder.record.get("edited_at", 0)
        log.warning(
            f"The code of {', '.join(edited)} has been edited since step {step:,}. Any further "
            "steps use it as it is now, and their rewards are not compared with earlier ones."
        )
        return step

    def _edited_images(self, data: Dataset) -> list[str]:
        """Names the images that differ from the run's, if the cache still has its list of them."""
        earlier: dict[str, object] = {}
        for key in filter(str.isalnum, self.folder.record.get("token_caches", [])):
            with suppress(OSError, ValueError, TypeError):
                earlier |= {image.location: image.facts for image in TokenCache(key).images()}
        edited = [
            public_name(image.location)
            for _, cache in data.sources
            for image in cache.images()
            if earlier.get(image.location, image.facts) != image.facts
        ]
        others = f", as have {len(edited) - 1:,} other image(s)" if len(edited) > 1 else ""
        return [f"{name} has changed{others}" for name in edited[:1]]

    def _start_from(self, init_from: InitFrom, blueprint: Blueprint) -> None:
        start = init_from.read(blueprint, self.config.seed)
        self.starting_tensors = start.trainable
        self._freeze(start.frozen)
        log.info(f"Starting from {init_from.place}, with a fresh optimizer.")
        if start.frozen:
            log.info(
                f"{len(start.frozen):,} of its tensors are of a kind that is not trained here, "
                f"such as {next(iter(start.frozen))}. They stay frozen, in every checkpoint."
            )

    def _freeze(self, frozen: Tensors) -> None:
        """Keeps copies of the frozen tensors, since their checkpoint may be pruned."""
        self.frozen = {
            name: Lazy.of(lazy.load().to(torch.float32, copy=True).contiguous())
            for name, lazy in frozen.items()
        }

    def reopen_init_from(self) -> None:
        """Rereads init_from for a resumed run that needs it, and refuses one that has changed."""
        try:
            if init_from := self.preflight.init_from:
                start = init_from.read(self.job.plan.blueprint, self.config.seed)
                self.starting_tensors = start.trainable
                recorded = self.folder.record.get("started_from", {}).get("fingerprint")
                if recorded != init_from.fingerprint:
                    raise UserError(f"{init_from.place} has changed.")
        except UserError as error:
            raise UserError(
                f"The run compares with the model as it began, so it needs init_from as it was. "
                f"{error}"
            ) from None

    def weights_to_load(self) -> Tensors:
        """Returns the base weights, with the frozen tensors of init_from merged in."""
        if not self.frozen:
            return self.base.tensors
        info = AdapterInfo(scaling=self.job.adapter_info.scaling)
        return merged(self.base, Trained(self.frozen, info))
