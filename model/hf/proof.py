"""Finds the fastest way to run an architecture that is exact, on a shrunken random copy of it.

Our network runs a small tree of samples, with adapters. Its logits and gradients must be those of
stock transformers, with the adapters merged in, on each sample alone.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.backbone import BuildOptions, Network
from model.batch import Batch, forest, unlabelled
from model.blueprint import Blueprint, Parts
from model.device import Device, KernelTraits, is_out_of_memory
from model.hf import reference, shrinking, stock
from model.hf.backbone import HfBackbone
from model.hf.findings import Findings
from model.hf.simulated_ranks import run_on_ranks
from model.kernels.attention import Attention, DenseAttention
from model.kernels.cache import Need, Node, TreeCache
from model.kernels.cached_step import CachedStep
from model.kernels.context import ContextAttention, local_slice
from model.kernels.trunk import TrunkAttention
from model.lora import LoraArgs, adapter_name, weight_name
from model.loss import Outputs
from model.ranks import RankGroup
from model.sample import Sample

# Rounding gives less than a tenth of these, and a leak a hundred times as much.
_LOGIT_TOLERANCE = 1e-3  # of the logits' standard deviation
_GRADIENT_TOLERANCE = 5e-3  # of each gradient's norm
_LORA = LoraArgs(rank=2, scaling=1.5)
_HOST = Device(torch.device("cpu"), KernelTraits())
_PREFIX = 11  # tokens, more than a shrunken window
_PADDING = 5
_DECODED = 2  # tokens, one at a time
_CONTEXT_RANKS = 2
_FEWEST_BLOCKS = 4
_FIRST_BLOCKS = 8  # past these, even the repeats before a new kind of block are dropped


class Inexact(Exception):
    pass


def _samples() -> list[np.ndarray]:
    """Returns a tree that forks twice, once after a single token, and an unrelated sample."""
    tokens = np.random.default_rng(0).permutation(np.arange(3, 100))
    cuts = [_PREFIX, _PREFIX + 1, 24, 29, 36]
    trunk, twig, first, second, third, apart = np.split(tokens[:55], cuts)
    return [np.r_[trunk, twig, first], np.r_[trunk, twig, second], np.r_[trunk, third], apart]


def _batch(samples: list[np.ndarray], share: bool) -> Batch:
    return forest([Sample(tokens, np.ones(len(tokens), bool)) for tokens in samples], share)


def _slice_length(batch: Batch) -> int:
    """Returns a length at which the first rank's slice ends inside an image, or else a sample."""
    tokens = batch.tokens.numpy()
    cuts = 1 + np.flatnonzero(np.diff(batch.positions.numpy()) == 1)
    cuts = cuts[cuts * _CONTEXT_RANKS > len(batch)]
    in_an_image = (tokens[cuts - 1] < 0) & (tokens[cuts] < 0)
    return int(cuts[in_an_image.argmax()])


@torch.no_grad()
def _require_causal(model: Any, tokens: np.ndarray) -> None:
    first = reference.logits_of(model, tokens)
    second = reference.logits_of(model, np.r_[tokens[:_PREFIX], tokens[_PREFIX:] + 1])
    if (first - second)[:_PREFIX].abs().max() > _LOGIT_TOLERANCE * first.std():
        raise stock.Unsupported("its tokens see those that follow them")


class Trial:
    """One random copy, and what stock transformers makes of it."""

    def __init__(
        self,
        settings: stock.Settings,
        first_blocks: int | None,
        seed: int,
        samples: list[np.ndarray] | None = None,
        prefix: int = _PREFIX,
    ) -> None:
        """All but the last of the four `samples` share their first `prefix` tokens."""
        self.settings = settings
        self.first_blocks = first_blocks
        self.samples = samples or _samples()
        self.prefix = prefix
        text = _samples()[0]
        self._networks: dict[str, tuple[Network, Parts]] = {}
        model = reference.random_model(settings, first_blocks, seed)
        self.observed = reference.observe(model, text)
        _require_causal(model, text)
        model.requires_grad_(True)
        independent = reference.blocks_are_independent(model, text[:_PREFIX])
        reached = reference.reached_by_gradients(model, text)
        linears = [name for name in self.observed.linears if name in reached]
        self.observed = replace(self.observed, linears=linears, blocks_are_independent=independent)
        backbone = self.backbone = HfBackbone(settings, self.observed, first_blocks)
        self.has_experts = bool(backbone.stacks())
        self.weights = {}
        stock_weights = model.state_dict(keep_vars=True)
        for name in backbone.parameters:
            form = backbone.forms.get(name)
            weight = form.to_ours(stock_weights[form.name]) if form else stock_weights[name]
            self.weights[name] = weight.detach().clone()
        self._run_stock(model, backbone)

    def _run_stock(self, model: Any, backbone: HfBackbone) -> None:
        adapters = {}
        merged = {}
        for module in sorted(backbone.adapted_kinds(_LORA)):
            form = backbone.forms[weight_name(module)]
            weight = self.weights[weight_name(module)]
            experts = form.experts or 1
            a = torch.randn(experts * _LORA.rank, weight.shape[1]) * weight.shape[1] ** -0.5
            b = torch.randn(len(weight), _LORA.rank) * 0.1
            adapters[adapter_name(module, "A")] = a.requires_grad_()
            adapters[adapter_name(module, "B")] = b.requires_grad_()
            update = b.unflatten(0, (experts, -1)) @ a.unflatten(0, (experts, -1))
            merged[form.name] = form.to_stock(weight + _LORA.scaling * update.flatten(0, 1))
        self.weights |= {name: factor.detach() for name, factor in adapters.items()}

        model.requires_grad_(False)
        for name, weight in merged.items():
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner)._parameters[attribute] = weight.contiguous()
        logits = [self.stock_logits(model, number).float() for number in range(len(self.samples))]
        targets = torch.from_numpy(np.concatenate([tokens[1:] for tokens in self.samples]))
        F.cross_entropy(torch.cat(logits), self.as_targets(targets), reduction="sum").backward()
        self.logits = [each.detach() for each in logits]
        self.spread = torch.cat(self.logits).std()
        self.gradients = {name: factor.grad for name, factor in adapters.items()}

    # A trial with images overrides these four.

    def stock_logits(self, model: Any, number: int) -> Tensor:
        return reference.logits_of(model, self.samples[number][:-1])

    def as_targets(self, tokens: Tensor) -> Tensor:
        return tokens

    def prepared(self, batch: Batch) -> Batch:
        return batch

    def prepared_step(self, batch: Batch, spans: list[tuple[int, slice]]) -> Batch:
        """Takes a step of generation, which has these spans of the samples with these numbers."""
        return batch

    def _network(self, findings: Findings, static_shapes: bool = False) -> Network:
        """Returns our network without gradients. As in a run, one serves several checks."""
        key = repr([findings.attention, findings.fusable, static_shapes])
        if key not in self._networks:
            self._networks[key] = self._build(findings, static_shapes)
        network, self._parts = self._networks[key]
        network.zero_grad()
        return network

    @torch.no_grad()
    def _build(self, findings: Findings, static_shapes: bool) -> tuple[Network, Parts]:
        blueprint = Blueprint(self.backbone.run_as(findings), torch.float32, _LORA)
        options = BuildOptions(static_shapes=static_shapes, fuses=not static_shapes)
        network, parts = blueprint.build_with_parts(options)
        network.to_empty(device=_HOST.torch_device).fill_buffers()
        for held, tensor in network.state_dict().items():
            weights = [self.weights[name] for name in parts[held]]
            tensor.copy_(torch.cat(weights) if len(weights) > 1 else weights[0])
        return network.train(), parts

    def _require_logits(self, got: Tensor, want: Tensor) -> None:
        if got.shape != want.shape:
            raise Inexact(f"{got.shape[1]} logits in place of {want.shape[1]}")
        error = (got - want).abs().max() / self.spread
        if not error <= _LOGIT_TOLERANCE:
            raise Inexact(f"logits differ by {error:.2g} standard deviations")

    def _outputs(self, network: Network, batch: Batch, attention: Attention) -> Outputs:
        batch = self.prepared(batch)
        return Outputs(network(batch, attention, None), network.head(), batch, _HOST.traits)

    def train(self, findings: Findings, static_shapes: bool = False) -> None:
        """Raises unless this way to train is exact."""
        network = self._network(findings, static_shapes)
        groups = [list(range(len(self.samples)))]
        if findings.sharing == "samples":
            groups = [[number] for number in groups[0]]
        for group in groups:
            share = findings.sharing == "trees" and not static_shapes
            batch = _batch([self.samples[number] for number in group], share)
            if findings.sharing != "samples":
                batch = batch.padded(len(batch) + _PADDING)
            outputs = self._outputs(network, batch, DenseAttention(batch, _HOST))
            logits = outputs.logits().detach()
            for place, number in enumerate(group):
                self._require_logits(logits[batch.target_sample == place], self.logits[number])
            (-outputs.summed_log_probs()).backward()
        self._require_gradients(network)

    def train_with_trunk(self, findings: Findings) -> None:
        """Raises unless micro-batches are exact that share only their prefix's keys and states."""
        network = self._network(findings)
        prefix = self.prefix
        *sharing, apart = self.samples
        pieces = [Sample(tokens[: prefix + 1], np.ones(prefix + 1, bool)) for tokens in sharing]
        pieces.append(Sample(apart, np.ones(len(apart), bool)))
        trunk = forest(pieces, share=True, stem=sharing[0][:prefix])
        kept = TrunkAttention(DenseAttention(trunk, _HOST), None, prefix)
        trunk_loss = -self._outputs(network, trunk, kept).summed_log_probs()

        batch = _batch(sharing, share=True).without_trunk(prefix)
        batch = batch.padded(len(batch) + _PADDING)
        attention = TrunkAttention(DenseAttention(batch, _HOST), kept, 0)
        outputs = self._outputs(network, batch, attention)
        logits = outputs.logits().detach()
        for number in range(len(sharing)):
            want = self.logits[number][prefix:]
            self._require_logits(logits[batch.target_sample == number], want)
        (-outputs.summed_log_probs()).backward()
        trunk_loss.backward()
        self._require_gradients(network)

    def train_on_slices(self, findings: Findings) -> None:
        """Raises unless it is exact on context ranks, which each hold a slice of the tokens."""
        networks = [self._network(findings), self._build(findings, static_shapes=False)[0]]
        batch = _batch(self.samples, share=findings.sharing == "trees")
        batch = self.prepared(batch.padded(_CONTEXT_RANKS * _slice_length(batch)))
        wanted = torch.cat([self.logits[n] for n in dict.fromkeys(batch.target_sample.tolist())])

        def train_slice(ranks: RankGroup) -> None:
            network = networks[ranks.rank]
            local, is_kept = local_slice(batch, ranks, keep_all_targets=False)
            attention = ContextAttention(DenseAttention(batch, _HOST), ranks)
            outputs = self._outputs(network, local, attention)
            self._require_logits(outputs.logits().detach(), wanted[is_kept])
            (-outputs.summed_log_probs()).backward()

        run_on_ranks(_CONTEXT_RANKS, train_slice)
        self._require_gradients(*networks)

    def _require_gradients(self, *networks: Network) -> None:
        """Raises unless the sums of the networks' gradients are right."""
        norms = [want.norm() for want in self.gradients.values() if want is not None]
        negligible = 1e-4 * torch.stack(norms).median()
        held_names = {name: held for held, names in self._parts.items() for name in names}
        for name, want in self.gradients.items():
            parameters = [network.get_parameter(held_names[name]) for network in networks]
            zeros = torch.zeros_like(parameters[0])
            got = sum((each.grad for each in parameters if each.grad is not None), zeros)
            want = zeros if want is None else want
            error = (got - want).norm() / (want.norm() + negligible)
            if not error <= _GRADIENT_TOLERANCE:
                raise Inexact(f"the gradient of {name} differs by {error:.2g} of its norm")

    @torch.no_grad()
    def generate(self, findings: Findings) -> None:
        """Raises unless sequences in one cache get the logits that each has alone."""
        network = self._network(findings)
        prefix = self.prefix
        stem = Node(None, 0) if findings.keeps_trunks else None
        start = prefix if stem else 0
        # By node, the sample that its tokens come from.
        rows = {Node(stem, start): 0, Node(stem, start): 2, Node(None, 0): 3}
        sample_of = {stem: 0, **rows} if stem else rows
        cache = TreeCache(_HOST)
        cache.reserve(Need(node, len(self.samples[n]), 1) for node, n in sample_of.items())

        def require_step(pieces: list[tuple[Node, int]]) -> None:
            spans = []
            for node, count in pieces:
                first = node.start + node.length
                spans.append((sample_of[node], slice(first, first + count)))
            tokens = np.concatenate([self.samples[number][span] for number, span in spans])
            wanted = [self.logits[number][span] for number, span in spans]
            plan = cache.plan(pieces, len(tokens), is_fixed=False)
            step = CachedStep(cache, plan, cache.upload(plan.tables), tokens=tokens)
            every = torch.arange(len(tokens))
            batch = unlabelled(torch.from_numpy(tokens), step.tables["positions"], every)
            batch = self.prepared_step(batch, spans)
            with step.running():
                logits = self._outputs(network, batch, step).logits()
            self._require_logits(logits, torch.cat(wanted))

        first, second, apart = rows
        require_step([*([(stem, prefix)] if stem else []), (first, 2), (apart, prefix)])
        require_step([(first, prefix - start + 3), (second, prefix - start + 2)])
        for _ in range(_DECODED):
            require_step([(node, 1) for node in rows])


def _fault_in(error: Exception) -> str:
    """Returns the error as a clause, but raises a lack of memory, which is not the model's."""
    if is_out_of_memory(error):
        raise MemoryError(str(error)) from error
    if isinstance(error, Inexact | stock.Unsupported):
        return str(error)
    if "_Mask" in str(error):
        return "its attention reads the mask"
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


def _first_trial(settings: stock.Settings, kind: Callable[..., Trial]) -> Trial:
    """Returns a trial without the blocks that repeat earlier ones, unless the model needs them."""
    model = stock.language_model(settings, torch.float32)
    kinds = stock.kinds_of_blocks(model)
    # A copy with only these blocks serves if they are still of the same kinds.
    early = max(stock.blocks_for_every_kind(model, kinds[:_FIRST_BLOCKS]), _FEWEST_BLOCKS)
    layers = sorted({*range(early), *map(kinds.index, kinds)})
    if len(layers) < len(kinds):
        try:
            shallow = shrinking.with_layers(settings, len(kinds), layers)
            kept = stock.kinds_of_blocks(stock.language_model(shallow, torch.float32))
            if kept == [kinds[layer] for layer in layers]:
                return kind(shallow, None, seed=0)
        except Exception as error:  # whatever a model raises of a depth that doesn't suit it
            if is_out_of_memory(error):
                raise
    count = max(stock.blocks_for_every_kind(model, kinds), _FEWEST_BLOCKS)
    try:
        return kind(settings, count, seed=0)
    except (IndexError, ValueError):
        return kind(settings, None, seed=0)


class Prover:
    def __init__(self, settings: stock.Settings, kind: Callable[..., Trial] = Trial) -> None:
        self.kind = kind
        failures = []
        as_it_is = shrinking.with_every_expert_chosen(settings, shrinking.VOCABULARY)
        for small in [*shrinking.shrunken(settings), as_it_is]:
            self.is_shrunken = small is not as_it_is
            try:
                self.trials = [_first_trial(small, kind)]
                return
            except stock.Unsupported:
                raise
            except Exception as error:  # whatever a model raises of sizes that don't suit it
                if self.is_shrunken:
                    failures.append(_fault_in(error))
        raise stock.Unsupported(
            f"no shrunken copy of it runs, so nothing can be proven ({failures[0]})"
        )

    def fault(
        self, check: Callable[..., None], findings: Findings, retries: bool = True, **options: bool
    ) -> str | None:
        """Returns why a check fails, or None. Rounding can tip a router, so experts get a retry."""
        first = self.trials[0]
        try:
            check(first, findings, **options)
            return None
        except Inexact as error:
            if not (first.has_experts and retries):
                return _fault_in(error)
        except Exception as error:  # the model's own code, given what it did not expect
            return _fault_in(error)
        if len(self.trials) == 1:
            self.trials.append(self.kind(first.settings, first.first_blocks, seed=1))
        try:
            check(self.trials[1], findings, **options)
        except Exception as error:
            return _fault_in(error)
        return None

    def context_fault(self, check: Callable[..., None], findings: Findings) -> str | None:
        fault = self.fault(check, findings)
        return fault and f"with its tokens on {_CONTEXT_RANKS} ranks, {fault}"


def prove(settings: stock.Settings) -> Findings:
    """Returns the fastest way to run the model that is exact. Raises Unsupported if none is."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), stock.quietly():
        return _prove(Prover(settings))


def _prove(prover: Prover) -> Findings:
    best = prover.trials[0].observed
    reason = "its config has lengths that we can't shrink, so no short test can show a pack exact"
    layouts = {"trees": "prefix tree", "packs": "pack"} if prover.is_shrunken else {}
    for sharing, layout in layouts.items():
        findings = replace(best, sharing=sharing, reason=None if sharing == "trees" else reason)  # type: ignore[arg-type]
        fault = prover.fault(Trial.train, findings)
        if fault and findings.fusable:  # its code may need each projection's output contiguous
            findings = replace(findings, fusable={})
            fault = prover.fault(Trial.train, findings)
        if fault:
            reason = f"in a {layout}, {fault}"
            continue
        keeps_trunks = sharing == "trees" and not prover.fault(Trial.train_with_trunk, findings)
        findings = replace(findings, keeps_trunks=keeps_trunks)
        return replace(
            findings,
            caches=not prover.fault(Trial.generate, findings),
            static_shapes=not prover.fault(Trial.train, findings, static_shapes=True),
            context_fault=prover.context_fault(Trial.train_on_slices, findings),
        )

    alone = replace(
        best, fusable={}, sharing="samples", reason=reason, caches=False, static_shapes=False
    )
    alone = replace(alone, context_fault=f"it is exact only a sample at a time: {reason}")
    for attention in ("sdpa", "eager"):
        findings = replace(alone, attention=attention)
        fault = prover.fault(Trial.train, findings)
        if not fault:
            return findings
    raise stock.Unsupported(f"even on a sample alone, {fault}")
