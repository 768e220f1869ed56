"""Finds how an architecture takes images, and proves that our batches give it the same.

Stock transformers runs each sample alone, from all the tensors of the model's own processor. So it
makes its own positions and masks. The tower is replaced by random features on both sides.
"""

import inspect
import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args, get_type_hints

import numpy as np
import torch
from torch import Tensor

from model.batch import Batch
from model.hf import shrinking, stock, tower
from model.hf.findings import FOREST, Findings
from model.hf.proof import Prover, Trial
from model.images import ImageInputs, ImageRules, features_in, position_offsets
from model.sample import common_prefix

_FED_BLOCKS = 2
# Whether an image's tokens see each other both ways, in full and in windowed attention.
_TWO_WAY_CHOICES = ((False, False), (True, True), (False, True), (True, False))


@dataclass(frozen=True)
class Examples:
    """Three samples that share a prefix with an image, and one with another image in its place.

    The second has a further image.
    """

    ids: list[np.ndarray]  # as we write them
    inputs: list[dict[str, Tensor]]  # as the processor does
    offsets: dict[int, np.ndarray]  # of each image, by its id
    placeholder: int


class _Output:
    """Stands for a tower's output, and notes whether the model reads features for its blocks."""

    def __init__(self, images: list[Tensor], dim: int, form: str) -> None:
        parts = list(zip(*(features.split(dim, 1) for features in images), strict=True))
        formed: list[Any] = (
            parts if form == "sequence" else [torch.cat(part)[None] for part in parts]
        )
        self.pooler_output, *self._for_the_blocks = formed
        self.is_read = False

    def to_tuple(self) -> tuple[Any, ...]:
        return (self.pooler_output,)

    def __getattr__(self, name: str) -> Any:
        if name != tower.FOR_THE_BLOCKS:
            raise AttributeError(f"it reads its tower's {name}")
        self.is_read = True
        return self._for_the_blocks


class _ImageTrial(Trial):
    def __init__(
        self,
        examples: Examples,
        real: stock.Settings,
        settings: stock.Settings,
        first_blocks: int | None,
        seed: int,
    ) -> None:
        self.examples = examples
        settings, special = shrinking.with_room_for_images(settings, real)
        axes = len(next(iter(examples.offsets.values())))
        self.rules = ImageRules(special[examples.placeholder], axes)
        self._features: dict[int, Tensor] = {}
        samples = []
        for ids in examples.ids:
            small = [special.get(token, 3 + token % shrinking.PLAIN_TOKENS) for token in ids]
            samples.append(np.where(ids < 0, ids, small))
        prefix = min(common_prefix(samples[0], other) for other in samples[1:3])
        super().__init__(settings, first_blocks, seed, samples, prefix)

    def _all_features(self, image: int) -> Tensor:
        if image not in self._features:
            tokens = self.examples.offsets[image].shape[1] - 1
            self._features[image] = torch.randn(tokens, (1 + _FED_BLOCKS) * self.backbone.dim)
        return self._features[image]

    def _features_of(self, image: int) -> Tensor:
        features = self._all_features(image)
        return features if self.rules.feeds_blocks else features[:, : self.backbone.dim]

    def as_targets(self, tokens: Tensor) -> Tensor:
        return torch.where(tokens < 0, self.rules.placeholder, tokens)

    def stock_logits(self, model: Any, number: int) -> Tensor:
        """Also finds the form in which the model takes features, by trying each."""
        *others, last = get_args(get_type_hints(ImageRules)["form"])
        for form in others if number == 0 else ():
            try:
                return self._run_in_form(model, number, form)
            except (AttributeError, TypeError):
                self.rules = replace(self.rules, form=last)
        return self._run_in_form(model, number, self.rules.form)

    def _run_in_form(self, model: Any, number: int, form: str) -> Tensor:
        ids = self.samples[number]
        inputs = self.examples.inputs[number]
        images = map(self._all_features, dict.fromkeys(ids[ids < 0].tolist()))
        output = _Output(list(images), self.backbone.dim, form)
        inner = tower.image_model_in(model)
        vars(inner).pop("get_image_features", None)
        signature = inspect.signature(inner.get_image_features)
        ours = tower.arguments_for(inner.get_image_features, inputs)

        def run_tower(*args: Any, **kwargs: Any) -> _Output:
            given = signature.bind(*args, **kwargs).arguments
            theirs = {name: value for name, value in given.items() if isinstance(value, Tensor)}
            if theirs.keys() != ours.keys() or any(theirs[key] is not ours[key] for key in ours):
                raise stock.Unsupported("it changes its processor's tensors before its tower")
            return output

        inner.get_image_features = run_tower
        tokens = self.as_targets(torch.from_numpy(ids))[None]
        outputs = model(**inputs | {"input_ids": tokens}, use_cache=False, return_dict=True)
        self.rules = replace(self.rules, feeds_blocks=output.is_read)
        return outputs.logits[0, :-1]

    def prepared(self, batch: Batch) -> Batch:
        if batch.images is None:
            batch = batch.with_images(
                self.rules, self._features_of, self.examples.offsets.__getitem__
            )
        return replace(batch, target_token=self.as_targets(batch.target_token))

    def prepared_step(self, batch: Batch, spans: list[tuple[int, slice]]) -> Batch:
        offsets = None
        if axes := self.rules.position_axes:
            parts = []
            for number, span in spans:
                ids = self.samples[number]
                end = np.full(len(ids), len(ids))
                whole = position_offsets(ids, end, axes, self.examples.offsets.__getitem__)
                parts.append(whole[:, span])
            offsets = torch.from_numpy(np.concatenate(parts, 1))
        features = features_in(batch.tokens.numpy(), self._features_of)
        return replace(batch, images=ImageInputs(self.rules, features, offsets))


def prove_images(settings: stock.Settings, findings: Findings, examples: Examples) -> ImageRules:
    """Returns the rules under which all that `findings` allows is exact, or raises Unsupported."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), stock.quietly():
        prover = Prover(settings, partial(_ImageTrial, examples, settings))
        faults = []
        choices = _TWO_WAY_CHOICES if findings.attention == FOREST else _TWO_WAY_CHOICES[:1]
        # A second copy is slow to make, so every choice is tried on the first before any retry.
        rounds = (False, True) if prover.trials[0].has_experts else (False,)
        for retries, choice in itertools.product(rounds, choices):
            fault = prover.fault(partial(_check, *choice), findings, retries)
            if fault is None:
                first = prover.trials[0]
                assert isinstance(first, _ImageTrial)
                if not findings.context_fault:
                    fault = prover.context_fault(partial(_check_on_slices, *choice), findings)
                return replace(first.rules, placeholder=examples.placeholder, context_fault=fault)
            faults.append(fault)
    raise stock.Unsupported(f"with images, {faults[0]}")


def _check(in_full: bool, in_window: bool, trial: _ImageTrial, findings: Findings) -> None:
    trial.rules = replace(trial.rules, two_way_in_full=in_full, two_way_in_window=in_window)
    trial.train(findings)
    if findings.keeps_trunks:
        trial.train_with_trunk(findings)
    if findings.caches:
        trial.generate(findings)


def _check_on_slices(
    in_full: bool, in_window: bool, trial: _ImageTrial, findings: Findings
) -> None:
    trial.rules = replace(trial.rules, two_way_in_full=in_full, two_way_in_window=in_window)
    trial.train_on_slices(findings)
