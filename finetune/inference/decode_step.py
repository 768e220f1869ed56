"""Runs one step of generation: a forward pass over the cache, and the choice of the next tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.engine.compiling import compiling
from finetune.engine.engine import Engine
from finetune.engine.replica import Replica
from finetune.errors import brief, log
from finetune.inference.sampling import noise_key
from finetune.inference.scheduler import Branch, Row
from finetune.parallel.stage import Inputs
from model.batch import Batch, forest, unlabelled
from model.device import is_out_of_memory
from model.images import ImageInputs, features_in, position_offsets
from model.kernels.attention import Attention, TiledAttention
from model.kernels.cache import SCRATCH, StepPlan, TreeCache, is_decoding, padded
from model.kernels.cached_step import CachedStep, CheckedStep, FusedKernels
from model.layers.adapter import Adapter
from model.loss import Outputs
from model.ranks import ALONE
from model.sample import Sample

# Takes (rows, vocabulary) logits and each row's noise key. See `choose` in sampling.py.
Choose = Callable[[Tensor, Tensor], Tensor]
Pieces = Sequence[tuple[Branch, int]]

# Over all of a sampler's openings. By then, steps have taken about as long as compiling does.
STEPS_BEFORE_COMPILING = 2000
_GRAPH_SIZES = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512)  # in tokens
_SMALLEST_STATIC = 16
_KERNEL_TOLERANCE = {4: 1e-3, 2: 3e-2}  # by the bytes of a number, as a share of the norm
_GRAPH_TOLERANCE = {4: 1e-3, 2: 0.15}  # the same for logits, after every layer's rounding
_COMPARED_LOGITS = 256


def rows_that_sample(pieces: Pieces) -> list[Row]:
    """Returns the rows whose last token is among the pieces. Call it before they are planned."""
    return [node for node, count in pieces if isinstance(node, Row) and count == node.uncomputed]


def _token_tables(pieces: Pieces, tokens: int, rows: int, no_place: int) -> dict[str, np.ndarray]:
    """Returns a step's tokens and what it samples, padded to so many tokens and rows."""
    ids: list[int] = []
    unread_places = []
    last_tokens = []
    places = []
    keys = []
    for node, count in pieces:
        ids += [0] if node.unread else node.tokens[node.length : node.length + count]
        unread_places += [node.place if isinstance(node, Row) and node.unread else -1] * count
        if isinstance(node, Row) and count == node.uncomputed:
            last_tokens.append(len(ids) - 1)
            places.append(node.place)
            keys.append(noise_key(node.seed, node.end))
    return {
        "tokens": padded(ids, tokens),
        "unread_places": padded(unread_places, tokens, -1),
        "last_tokens": padded(last_tokens, rows),
        "places": padded(places, rows, no_place),
        "keys": padded(keys, rows),
    }


class DecodeStep(ABC):
    """Each method that runs a step returns (rows or more, 2), as `choose` does, on the device."""

    def __init__(self, engine: Engine, choose: Choose) -> None:
        self.engine = engine
        self.device = engine.runtime.device
        self.choose = choose
        self._is_checked = False
        self.fused: FusedKernels | None = None
        if not engine.settings.static_shapes:
            self.fused = engine.runtime.decode_kernels(engine.blueprint.dtype)

    @abstractmethod
    def opened(self) -> AbstractContextManager[None]:
        """Readies the weights as they are now. A collective."""

    @abstractmethod
    def run(self, cache: TreeCache, pieces: Pieces) -> Tensor:
        """Adds the pieces to the cache, and draws a token for each of `rows_that_sample`."""

    @abstractmethod
    def run_batch(self, batch: Batch, attention: Attention, keys: Tensor) -> Tensor:
        """Runs a batch that is on the host, and draws a token for each of its targets."""

    def _tables(
        self, pieces: Pieces, tokens: int, rows: int, no_place: int
    ) -> dict[str, np.ndarray]:
        """Returns `_token_tables`, with what any images add to the positions."""
        tables = _token_tables(pieces, tokens, rows, no_place)
        images = self.engine.images
        if not (images.rules and images.rules.position_axes):
            return tables
        offsets = np.zeros((images.rules.position_axes, tokens), np.int64)
        first = 0
        for node, count in pieces:
            if node.offsets is None:
                path = np.array([*(token for each in node.path for token in each.tokens), 0])
                end = np.full(len(path), len(path))
                of_path = position_offsets(path, end, len(offsets), images.offsets_of)
                node.offsets = of_path[:, node.start :].copy()
            places = np.arange(node.length, node.length + count)
            offsets[:, first : first + count] = node.offsets.take(places, axis=1, mode="clip")
            first += count
        return tables | {"offsets": offsets}

    def _with_images(
        self, batch: Batch, offsets: Tensor | None, tokens: np.ndarray | None
    ) -> Batch:
        """Adds what a step's images need. Without `tokens` on the host, it has none."""
        images = self.engine.images
        if images.rules is None:
            return batch
        features = None if tokens is None else features_in(tokens, images.features_of)
        return replace(batch, images=ImageInputs(images.rules, features, offsets))

    def run_uncached(self, tokens: list[int], seed: int) -> Tensor:
        ids = np.array([*tokens, 0])  # the last is a placeholder for the next token
        batch = forest([Sample(ids, np.arange(len(ids)) == len(tokens))])
        batch = batch.padded(len(batch) + -len(batch) % self.engine.sharding.token_ranks)
        batch = self.engine.images.attached(batch)
        keys = self.device.upload(torch.tensor([noise_key(seed, len(tokens))]))
        return self.run_batch(batch, TiledAttention(batch, self.device), keys)

    def _run_from_the_host(
        self, cache: TreeCache, pieces: Pieces, kind: type[CachedStep] = CachedStep
    ) -> tuple[Tensor, Any]:
        """Runs pieces whose tokens are all known, and also returns their step of this `kind`."""
        static_shapes = self.engine.settings.static_shapes
        tokens = sum(count for _, count in pieces)
        rows = max(len(rows_that_sample(pieces)), 1)
        if static_shapes:  # powers of two make few graphs
            tokens = max(1 << (tokens - 1).bit_length(), _SMALLEST_STATIC)
            rows = max(1 << (rows - 1).bit_length(), _SMALLEST_STATIC)
        tokens += -tokens % self.engine.sharding.token_ranks
        host = self._tables(pieces, tokens, rows, 0)
        plan = cache.plan(pieces, tokens, is_fixed=False)
        columns = host["tokens"], plan.tables["positions"], host["last_tokens"]
        batch = unlabelled(*map(torch.from_numpy, columns))
        offsets = torch.from_numpy(host["offsets"]) if "offsets" in host else None
        batch = self._with_images(batch, offsets, host["tokens"])
        needed = plan.tables | {"keys": host["keys"]}
        if static_shapes:  # their lengths vary, and only a fused kernel reads them
            del needed["tiles"], needed["pages"]
        tables = cache.upload(needed)
        step = kind(cache, plan, tables, self.fused, static_shapes, host["tokens"])
        with step.running():
            return self.run_batch(batch, step, tables["keys"]), step

    def probe(self, cache: TreeCache, shares_prefixes: bool) -> None:
        """Runs a small tree, which makes the cache's tensors. A collective.

        The first time, it also checks the fused kernels on that tree.
        """
        checks = not self._is_checked and self.engine.runtime.max_over_ranks(bool(self.fused))
        self._is_checked = True
        stem = Branch(None, list(range(3, 20))) if shares_prefixes and checks else None
        rows = [Row(stem, tokens, 0, False) for tokens in ([20, 21], [22])]
        nodes: list[Branch] = [stem, *rows] if stem else [*rows]
        states = int(self.engine.blueprint.backbone.has_scans)
        cache.reserve(node.need(states, more=1) for node in nodes)
        prefill = [(node, node.uncomputed) for node in nodes]
        if checks:
            steps = [self._run_from_the_host(cache, prefill, CheckedStep)[1]]
            for row in rows:
                row.tokens.append(23)
            steps.append(self._run_from_the_host(cache, [(row, 1) for row in rows], CheckedStep)[1])
            self._drop_wrong_kernels(steps)
        else:
            self._run_from_the_host(cache, prefill)
        for node in nodes:
            cache.drop(node)

    def _drop_wrong_kernels(self, steps: list[CheckedStep]) -> None:
        problem: object = next((step.failure for step in steps if step.failure), None)
        errors = [error for step in steps for error in step.errors]
        if errors and not problem:
            worst = torch.stack(errors).max().item()
            if not worst <= _KERNEL_TOLERANCE[self.engine.blueprint.dtype.itemsize]:
                problem = f"they differ from plain PyTorch by {worst:.2g}"
        if problem:
            log.warning(
                f"The fused kernels for generation failed their check ({brief(problem)}). "
                "Using slower ones."
            )
            self.fused = None


class ShardedStep(DecodeStep):
    """Runs through the engine, whose ranks each hold a part of the model. A step is a collective.

    With `has_same_rows`, every rank runs the same rows. Otherwise each runs its own.
    """

    def __init__(self, engine: Engine, choose: Choose, has_same_rows: bool) -> None:
        super().__init__(engine, choose)
        self.has_same_rows = has_same_rows

    @contextmanager
    def opened(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.engine.release_for_update()

    def run(self, cache: TreeCache, pieces: Pieces) -> Tensor:
        return self._run_from_the_host(cache, pieces)[0]

    def run_batch(self, batch: Batch, attention: Attention, keys: Tensor) -> Tensor:
        engine = self.engine
        inputs = engine.inputs(batch, attention)
        # The blocks were compiled for training, and would compile again for the cache.
        with torch.compiler.set_stance("force_eager") if engine.settings.compile else nullcontext():
            logits = engine.infer(inputs, Outputs.logits)
        if not self.has_same_rows:
            assert logits is not None
            return self.choose(logits, keys)
        is_local = inputs.batch.target_weight[:, None]  # context ranks each have some targets
        results = torch.zeros_like(is_local).repeat(1, 2)
        if logits is not None:
            reports = engine.sharding.data_rank == 0 and engine.sharding.tensor_rank == 0
            # Masked, not skipped, so that a lazy device still runs the model's collectives.
            results = torch.where(is_local * int(reports) > 0, self.choose(logits, keys), results)
        results = engine.runtime.sum_over_ranks(results)
        engine.runtime.end_graph()
        return results


@dataclass(frozen=True)
class _Graph:
    tables: Tensor  # that it reads, flattened
    replay: Callable[[], tuple[Tensor, Tensor]]


class LocalStep(DecodeStep):
    """Runs a whole model on this rank. Tokens stay on the device, so no step waits for it.

    Where the device has graphs, a small step is padded to a fixed size and replayed as one.
    """

    def __init__(self, engine: Engine, choose: Choose, may_compile: bool) -> None:
        super().__init__(engine, choose)
        self._will_compile = may_compile and engine.runtime.backend.compiles
        self.replica = Replica(engine, trims_last_block=not self._will_compile)
        self.captures = engine.runtime.backend.captures_graphs
        # Padding stays within these too. The sampler lowers them to fit its budget.
        self.most_rows = engine.runtime.backend.full_speed.rows
        self.most_tokens = engine.runtime.backend.full_speed.tokens
        # The token that was last drawn at each place. One more place takes those of padding.
        self.latest = self.device.upload(torch.zeros(self.most_rows + 1, dtype=torch.long))
        self._graphs: dict[int, _Graph] = {}  # by tokens
        self._layout = (0, 0, 0)  # the sizes of the cache that those read, and how many tables
        self._checked_sizes: set[int] = set()
        self._checked_adapters: list[bool] = []  # which were enabled in those graphs
        self._graph_steps = 0

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A graph reads one opening's weights and cache, so each opening captures its own.

        Those run the same kernels as the last one's, and need no second warm-up or check.
        """
        # Ranks that each compiled in an opening of their own would make the others wait each time.
        self._graph_steps = self.engine.runtime.max_over_ranks(self._graph_steps)
        try:
            with self.replica.filled():
                modules = self.replica.stage.modules()
                adapters = [module.enabled for module in modules if isinstance(module, Adapter)]
                if adapters != self._checked_adapters:
                    self._checked_adapters = adapters
                    self._checked_sizes.clear()
                yield
        finally:
            self._graphs.clear()

    def _eagerly(self) -> AbstractContextManager[Any]:
        if self.replica.is_compiled:
            return torch.compiler.set_stance("force_eager")
        return nullcontext()

    def run_batch(self, batch: Batch, attention: Attention, keys: Tensor) -> Tensor:
        inputs = Inputs(batch.to(self.device), attention, self.device.traits, ALONE)
        with self._eagerly():
            return self.choose(self.replica.logits(inputs), keys)

    def _forward(
        self,
        cache: TreeCache,
        plan: StepPlan,
        tables: dict[str, Tensor],
        on_host: np.ndarray | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the results, and a few of each row's logits by which to check a graph.

        A step with images needs its tokens `on_host` too.
        """
        places = tables["unread_places"]
        tokens = torch.where(places < 0, tables["tokens"], self.latest[places])
        batch = unlabelled(tokens, tables["positions"], tables["last_tokens"])
        batch = self._with_images(batch, tables.get("offsets"), on_host)
        step = CachedStep(cache, plan, tables, self.fused, tokens=on_host)
        with step.running():
            logits = self.replica.logits(Inputs(batch, step, self.device.traits, ALONE))
        compared = logits[:, :_COMPARED_LOGITS].clone()
        return self.choose(logits, tables["keys"]), compared

    def _graph_size(self, pieces: Pieces) -> int | None:
        if not self.captures or not self.fused:
            return None
        if any(node.has_images_ahead for node, _ in pieces):
            return None
        tokens = sum(count for _, count in pieces)
        if self.engine.blueprint.backbone.has_scans and not is_decoding(pieces):
            return None  # the scans' work then depends on the shape of the tree
        return next((min(size, self.most_tokens) for size in _GRAPH_SIZES if size >= tokens), None)

    def run(self, cache: TreeCache, pieces: Pieces) -> Tensor:
        size = self._graph_size(pieces)
        tokens = size or sum(count for _, count in pieces)
        rows = min(size, self.most_rows) if size else max(len(rows_that_sample(pieces)), 1)
        host = self._tables(pieces, tokens, rows, self.most_rows)
        plan = cache.plan(pieces, tokens, is_fixed=bool(size))
        host |= plan.tables
        if size and not self.engine.blueprint.backbone.has_scans:
            del host["sources"], host["targets"]  # their lengths vary, and nothing reads them
        graph = self._graph(cache, plan, host) if size else None
        if graph:
            tables = cache.upload(host, into=graph.tables)
            results = graph.replay()[0].clone()
        else:
            tables = cache.upload(host)
            with self._eagerly():
                results, _ = self._forward(cache, plan, tables, host["tokens"])
        self.latest.index_copy_(0, tables["places"], results[:, 0].long())
        return results

    # Graphs

    def _graph(
        self, cache: TreeCache, plan: StepPlan, host: dict[str, np.ndarray]
    ) -> _Graph | None:
        """Returns the graph for a step of this size, or None once graphs have failed."""
        self._graph_steps += 1
        starts_compiling = self._will_compile and self._graph_steps >= STEPS_BEFORE_COMPILING
        layout = cache.pages.size, cache.states.size, len(host)
        if starts_compiling or layout != self._layout:
            self._graphs.clear()
            self._layout = layout
        if starts_compiling:
            self._will_compile = False
            self.replica.compile()
            self._checked_sizes.clear()
        size = len(host["tokens"])
        while self.captures and size not in self._graphs:
            phase = compiling(self.engine.runtime, "the decode step")
            try:
                with phase if starts_compiling and self.replica.is_compiled else nullcontext():
                    self._graphs[size] = self._captured(cache, plan, host)
            except Exception as error:  # whatever the compiler, the driver or the model raises
                if is_out_of_memory(error):
                    raise
                self._fall_back(error)
        return self._graphs.get(size)

    def _fall_back(self, error: Exception) -> None:
        self._graphs.clear()
        self._checked_sizes.clear()
        if self.replica.is_compiled:
            log.warning(f"The compiled decode step failed ({brief(error)}). Using the slower one.")
            self.replica.undo_compile()
        else:
            log.warning(
                f"The decode step can't run as a CUDA graph ({brief(error)}). Generation is slower."
            )
            self.captures = False

    def _captured(self, cache: TreeCache, plan: StepPlan, host: dict[str, np.ndarray]) -> _Graph:
        """Captures the step on blank tables. The first of each size is checked on the real ones."""
        flat = self.latest.new_empty(sum(table.size for table in host.values()))
        tables = cache.upload({name: 0 * table for name, table in host.items()}, into=flat)
        size = len(host["tokens"])
        is_checked = size in self._checked_sizes
        run = partial(self._forward, cache, plan, tables)
        graph = _Graph(flat, self.engine.runtime.capture(run, is_warm=is_checked))
        if is_checked:
            return graph

        # Keys and values can be written twice, but a state must advance only once.
        trial = dict(host)
        if "targets" in host:
            trial["targets"] = np.full_like(host["targets"], SCRATCH)
        cache.upload(trial, into=flat)
        got = graph.replay()[1].clone()
        with self._eagerly():
            _, want = self._forward(cache, plan, cache.upload(trial))
        # Rounding can tip a router in a few rows, so the median decides.
        rows = max(int((host["places"] != self.most_rows).sum()), 1)
        errors = (got - want).norm(dim=1) / (want - want.mean(1, keepdim=True)).norm(dim=1)
        error = errors[:rows].sort().values[(rows - 1) // 2].item()
        if not error <= _GRAPH_TOLERANCE[self.engine.blueprint.dtype.itemsize]:
            raise ArithmeticError(f"its logits differ from the eager step's by {error:.2g}")
        self._checked_sizes.add(size)
        return graph
