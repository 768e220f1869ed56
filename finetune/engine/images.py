"""Gives an engine's batches the features of their images.

A frozen tower runs once for each image, and its output is read from the cache from then on. Images
that the cache has no room for, and those of a tower that has adapters, are computed when needed.
"""

import gc
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.engine import feature_cache
from finetune.engine.feature_cache import FeatureCache
from finetune.engine.streaming import stream
from finetune.errors import BadData, NonFinite, UserError, brief, log
from finetune.io import cache_folder
from finetune.io.image_sources import copy_path, store_copy
from finetune.io.images import CheckedImage, decoded, known
from model.backbone import Network
from model.batch import Batch
from model.device import is_out_of_memory
from model.images import ImageRules, Tower

if TYPE_CHECKING:  # it imports transformers' models, which is slow
    from finetune.weights.vision import Vision, VisionFiles

_IMAGES_A_ROUND = 4  # for each rank. Threads prepare them while the tower runs.
_ANNOUNCED_IMAGES = 8
_SECONDS_BETWEEN_LOGS = 30.0
_REMEMBERED_OFFSETS = 1024


class Images:
    def __init__(self, runtime: Runtime, dtype: torch.dtype, network: Network | None) -> None:
        """`network` is the engine's, if that holds the tower."""
        self.runtime = runtime
        self.dtype = dtype
        self.network = network
        self.open_files: Callable[[], VisionFiles] | None = None  # on rank 0
        self.vision: Vision | None = None  # from the first image on
        self._files: VisionFiles | None = None
        self._tower: Tower | None = network
        self._cache: FeatureCache | None = None
        self._images: dict[int, CheckedImage] = {}  # those that are prepared, by id
        self._cached: set[int] = set()
        self.offsets_of = lru_cache(_REMEMBERED_OFFSETS)(self._offsets_of)

    @property
    def rules(self) -> ImageRules | None:
        return self.vision.rules if self.vision else None

    @property
    def prepared(self) -> set[int]:
        return set(self._images)

    # Preparing

    def prepare(self, ids: Iterable[int], keeps_tower: bool = True) -> None:
        """Readies these images, which rank 0 has checked. A collective, unless none is new.

        Without `keeps_tower`, a frozen tower is freed if the cache took them all.
        """
        new = sorted(set(ids) - self._images.keys())
        if not new:
            return
        if self.vision is None:
            self.vision, self._cache = self.runtime.from_rank0(self._open)
        self._images.update(self.runtime.from_rank0(lambda: {token: known[token] for token in new}))
        uncached = self._fill(self._cache, new) if self._cache else new
        if uncached:
            self._load_tower()
            self._send_files(uncached)
        if not keeps_tower and len(self._cached) == len(self._images):
            self._tower = None
            gc.collect()
            self.runtime.free_cache()

    def _open(self) -> tuple["Vision", FeatureCache | None]:
        assert self.open_files, "this engine was built for text alone"
        files = self._files = self.open_files()
        if self.network:
            return files.vision, None
        facts = files.weights_digest, files.processor.identity, files.vision.rules, self.dtype
        return files.vision, FeatureCache(*facts)

    def _load_tower(self) -> None:
        """Loads the frozen tower, unless there is one. A collective."""
        if self._tower:
            return
        assert self.vision
        tower = self.vision.empty_tower(self.dtype)
        tensors = tower.allocate(self.runtime.device.torch_device)

        def take(name: str, full: Tensor) -> None:
            tensors[name].copy_(full)

        stream(self.runtime, self._files.tensors if self._files else None, take)
        self._tower = tower

    def _lacked_by_a_machine(self, ids: list[int], has: Callable[[int], bool]) -> list[int]:
        """Returns the images for which `has` is false on any machine. A collective."""
        runtime = self.runtime
        share = ids[runtime.local_rank :: runtime.local_world]
        lacked = [token for token in share if not has(token)]
        return sorted({token for each in runtime.from_all_ranks(lacked) for token in each})

    def _in_rounds(self, ids: list[int]) -> Iterator[dict[int, bytes]]:
        """Yields the images' files on every rank, a few for each at a time. A collective."""

        def read(some: list[int]) -> dict[int, bytes]:
            return {token: self._images[token].read() for token in some}

        size = _IMAGES_A_ROUND * self.runtime.world
        for first in range(0, len(ids), size):
            yield self.runtime.from_rank0(partial(read, ids[first : first + size]))

    def _fill(self, cache: FeatureCache, ids: list[int]) -> list[int]:
        """Has the ranks compute what the cache lacks, and returns what it has no room for."""
        runtime = self.runtime
        cache.hold(ids)
        missing = self._lacked_by_a_machine(ids, cache.is_whole)
        stored = 0
        if missing:
            self._load_tower()
            assert self.vision
            self.vision.processor.check_kwargs()  # threads must not race to make its first call
            room = min(runtime.from_all_ranks(feature_cache.room()))
            with _progress(len(missing), runtime) as advance, ThreadPoolExecutor() as threads:
                for files in self._in_rounds(missing):
                    own = list(files)[runtime.rank :: runtime.world]
                    inputs = threads.map(self._inputs, own, [files[token] for token in own])
                    entries = dict(zip(own, map(self._entry, own, inputs), strict=True))
                    room -= sum(runtime.from_all_ranks(sum(map(len, entries.values()))))
                    if room < 0:
                        break
                    self._store(cache, entries)
                    stored += len(files)
                    advance(len(files))
            if runtime.local_rank == 0:
                cache_folder.prune()
            runtime.barrier()
        uncached = missing[stored:]
        if uncached and len(self._cached) + len(ids) == len(self._images):  # for the first time
            log.warning(
                f"The cache has no room for the features of {len(uncached):,} image(s), so the "
                "tower stays loaded, and computes those each time. To be faster, raise "
                f"{cache_folder.LIMIT_VARIABLE}, or free some of the cache's disk."
            )
        self._cached.update(set(ids).difference(uncached))
        return uncached

    def _store(self, cache: FeatureCache, entries: dict[int, bytes]) -> None:
        """Stores every rank's entries on every machine. A collective."""
        runtime = self.runtime
        if runtime.local_world < runtime.world:
            from_all = [entry for each in runtime.from_all_ranks(entries) for entry in each.items()]
            entries = dict(from_all[runtime.local_rank :: runtime.local_world])
        for token, entry in entries.items():
            cache.store(token, entry)

    def _send_files(self, ids: list[int]) -> None:
        """Copies rank 0's image files to the machines that can't read them. A collective."""
        runtime = self.runtime
        if runtime.local_world == runtime.world:
            return

        def is_here(token: int) -> bool:
            try:
                content = self._images[token].read()
            except BadData:
                return False
            cache_folder.hold(copy_path(self._images[token].sha256).name)
            return bool(content)

        for files in self._in_rounds(self._lacked_by_a_machine(ids, is_here)):
            for token in list(files)[runtime.local_rank :: runtime.local_world]:
                if not is_here(token):
                    store_copy(files[token])
        runtime.barrier()

    # One image

    def _inputs(self, token: int, content: bytes | None = None) -> dict[str, Tensor]:
        assert self.vision
        return self.vision.processor.inputs_of(decoded(content or self._images[token].read()))

    def _run_tower(self, token: int, inputs: dict[str, Tensor]) -> Tensor:
        assert self._tower and self.rules
        upload = self.runtime.device.upload
        on_device = {name: upload(value) for name, value in inputs.items()}
        try:
            features = self._tower.image_features(on_device, self.rules)
        except Exception as error:  # the start-up proof does without the tower's own code
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"{self._images[token].path}: the model's vision tower fails on it "
                f"({brief(error)}). Check processor_kwargs, or use another model."
            ) from error
        tokens = int((inputs["input_ids"] == self.rules.placeholder).sum())
        if len(features) != tokens:
            raise UserError(
                f"{self._images[token].path}: the model's processor makes {tokens:,} tokens of it, "
                f"and its tower {len(features):,}. Check processor_kwargs, and that the "
                "processor's files are this model's."
            )
        return features

    @torch.no_grad()
    def _entry(self, token: int, inputs: dict[str, Tensor]) -> bytes:
        assert self.vision
        features = self._run_tower(token, inputs).cpu()
        if not features.isfinite().all():
            raise NonFinite(
                f"{self._images[token].path}: the vision tower's output for it is not finite. "
                "Use dtype: bfloat16 or float32."
            )
        return feature_cache.entry_of(features, self.vision.offsets_of(inputs))

    def _offsets_of(self, token: int) -> np.ndarray:
        assert self.vision
        if self._cache and token in self._cached:
            return self._cache.read(token, "offsets").numpy().copy()
        return self.vision.offsets_of(self._inputs(token))

    def features_of(self, token: int, trains: bool = False) -> Tensor:
        """Returns an image's features on the device. With `trains`, they may have a graph."""
        if self._cache and token in self._cached:
            return self.runtime.device.upload(self._cache.read(token, "features"))
        if self.network and self.network.training != trains:
            self.network.train(trains)
        with torch.set_grad_enabled(trains and self.network is not None):
            return self._run_tower(token, self._inputs(token))

    def attached(self, batch: Batch, features_of: Callable[[int], Tensor] | None = None) -> Batch:
        """Returns a padded batch on the host with what its images need, once there are any."""
        if self.rules is None:
            return batch
        return batch.with_images(self.rules, features_of or self.features_of, self.offsets_of)


class StepImages:
    """The features of a step's images, each computed once however many micro-batches have it.

    A tower that trains runs backward for an image after the last of those has.
    """

    def __init__(self, images: Images, trains: bool) -> None:
        self.images = images
        self.trains = trains
        self._features: dict[int, tuple[Tensor, Tensor]] = {}  # with their graph, and cut from it

    def features_of(self, token: int) -> Tensor:
        if token not in self._features:
            features = self.images.features_of(token, self.trains)
            cut = features.detach().requires_grad_(features.requires_grad)
            self._features[token] = features, cut
        return self._features[token][1]

    def finish(self, token: int) -> None:
        features, cut = self._features.pop(token)
        if cut.grad is not None:
            features.backward(cut.grad)


@contextmanager
def _progress(total: int, runtime: Runtime) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many more images are done. Without a terminal, it logs."""
    from rich import console, progress

    if total >= _ANNOUNCED_IMAGES:
        log.info(f"Running the vision tower on {total:,} images, once for each.")
    terminal = console.Console(stderr=True)
    has_bar = runtime.rank == 0 and terminal.is_terminal and total >= _ANNOUNCED_IMAGES
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=terminal, transient=True, disable=not has_bar) as bar:
        task = bar.add_task("", total=total)
        logged = time.perf_counter()

        def advance(count: int) -> None:
            nonlocal logged
            bar.advance(task, count)
            if not has_bar and time.perf_counter() - logged > _SECONDS_BETWEEN_LOGS:
                log.info(f"  {bar.tasks[0].completed:,.0f} of {total:,} images")
                logged = time.perf_counter()

        yield advance
