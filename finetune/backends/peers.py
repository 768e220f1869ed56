"""How the ranks find each other, and how one rank's failure ends them all with one message."""

import os
import sys
import threading
import time
import traceback
import uuid
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from finetune.errors import explain

_POLL_SECONDS = 0.25


class Peers:
    def __init__(self) -> None:
        shared, self.rank, self.world = next(
            dist.rendezvous("env://", timeout=timedelta(minutes=30))
        )
        self.store = dist.PrefixStore(self._agree_on_attempt(shared), shared)
        # Its own connection: the main thread may be blocked on the other.
        self._alarm = self.store.clone()  # type: ignore[attr-defined]
        self._failing, self._done = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _agree_on_attempt(self, store: dist.Store) -> str:
        """A name that only this launch uses. torchrun's store outlives a restart, stale keys and all."""
        token = uuid.uuid4().hex
        if self.rank:
            store.set(f"shardtune/hello/{self.rank}", token)
            attempt = store.get(f"shardtune/reply/{token}").decode()
            store.add(f"{attempt}/present", 1)
            return attempt
        while store.add(f"{token}/present", 0) < self.world - 1:
            for rank in range(1, self.world):
                store.set(f"shardtune/reply/{store.get(f'shardtune/hello/{rank}').decode()}", token)
            time.sleep(0.02)
        return token

    def _watch(self) -> None:
        try:
            while not self._alarm.check(["failure"]):
                if self._done.wait(_POLL_SECONDS):
                    return
            with self._failing:
                self._leave()
        except dist.DistError:
            pass  # the launcher is gone; the loop notices, or the next collective does

    def _leave(self) -> NoReturn:
        """Exits, after showing the first failure once on each machine."""
        message = self._alarm.get("failure").decode()
        node = os.environ.get("GROUP_RANK", "0")
        tells = self._alarm.add(f"telling/{node}", 1) == 1
        try:
            if tells:
                print(message, file=sys.stderr, flush=True)
                self._alarm.set(f"told/{node}", "")
            self._alarm.wait([f"told/{node}"], timedelta(seconds=5))
            time.sleep(
                2 * _POLL_SECONDS
            )  # the store may end with this launcher, before other machines read it
        finally:
            os._exit(1)

    def fail(self, error: BaseException) -> NoReturn:
        explained = explain(error)
        message = f"error: {explained}" if explained else "".join(traceback.format_exception(error))
        with self._failing:
            try:
                self._alarm.compare_set(
                    "failure", "", f"[rank {self.rank}] {message}" if self.rank else message
                )
                self._leave()
            except dist.DistError:
                print(message, file=sys.stderr, flush=True)
                os._exit(1)

    def close(self) -> None:
        self._done.set()
        self._watcher.join()
