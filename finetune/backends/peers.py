"""Brings the ranks together, and ends them all with one message when one of them fails."""

import json
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from finetune.errors import Failure

_POLL_SECONDS = 0.25


class Peers:
    def __init__(self, before_exit: Callable[[Failure], None]) -> None:
        self._before_exit = before_exit
        rendezvous = dist.rendezvous("env://", timeout=timedelta(minutes=30))
        launchers_store, self.rank, self.world = next(rendezvous)
        self.store = dist.PrefixStore(self._agree_on_attempt(launchers_store), launchers_store)
        # This is a second connection, since the main thread may be blocked on the first.
        self._failure_store = self.store.clone()  # type: ignore[attr-defined]
        self._failing = threading.Lock()
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _agree_on_attempt(self, store: dist.Store) -> str:
        """Returns a key prefix for this launch, since torchrun's store outlives a restart.

        Each rank says hello with a fresh token, and rank 0 answers that token with its own. It
        keeps answering until all are present, since a hello may be a stale one. A collective.
        """
        token = uuid.uuid4().hex
        if self.rank != 0:
            store.set(f"shardtune/hello/{self.rank}", token)
            attempt = store.get(f"shardtune/reply/{token}").decode()
            store.add(f"{attempt}/present", 1)
            return attempt
        while store.add(f"{token}/present", 0) < self.world - 1:
            for rank in range(1, self.world):
                their_token = store.get(f"shardtune/hello/{rank}").decode()
                store.set(f"shardtune/reply/{their_token}", token)
            time.sleep(0.02)
        return token

    def _watch(self) -> None:
        try:
            while not self._failure_store.check(["failure"]):
                if self._done.wait(_POLL_SECONDS):
                    return
            with self._failing:
                self._exit_with_failure()
        except dist.DistError:
            pass  # the launcher is gone; the loop notices, or the next collective does

    def _exit_with_failure(self) -> NoReturn:
        """Exits, after showing the first failure once on each machine."""
        kind, message, shown = json.loads(self._failure_store.get("failure"))
        node = os.environ.get("GROUP_RANK", "0")
        is_first_here = self._failure_store.add(f"telling/{node}", 1) == 1
        try:
            if is_first_here:
                print(shown, file=sys.stderr, flush=True)
                self._failure_store.set(f"told/{node}", "")
            self._let_rank0_finish(Failure(kind, message))
            self._failure_store.wait([f"told/{node}"], timedelta(seconds=5))
            # The store may end with this launcher, before other machines have read it.
            time.sleep(2 * _POLL_SECONDS)
        finally:
            os._exit(1)

    def _let_rank0_finish(self, failure: Failure) -> None:
        """Waits for rank 0 to upload any checkpoint, since torchrun ends it once a rank exits."""
        if self.rank == 0:
            self._failure_store.set("finishing", "")
            self._before_exit(failure)
            self._failure_store.set("finished", "")
        else:
            self._failure_store.wait(["finishing"], timedelta(seconds=5))
            self._failure_store.wait(["finished"], timedelta(hours=1))

    def fail(self, failure: Failure) -> NoReturn:
        """Tells every rank of this one's failure, and exits."""
        shown = failure.message if failure.is_a_bug else f"error: {failure.message}"
        if self.rank != 0:
            shown = f"[rank {self.rank}] {shown}"
        with self._failing:
            try:
                self._failure_store.compare_set("failure", "", json.dumps([*failure, shown]))
                self._exit_with_failure()
            except dist.DistError:
                print(shown, file=sys.stderr, flush=True)
                os._exit(1)

    def close(self) -> None:
        self._done.set()
        self._watcher.join()
