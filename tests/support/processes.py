"""Runs that go on in the background, to be signalled or killed."""

import os
import subprocess
import time

import psutil

from tests.support import fork_server
from tests.support.launch import ROOT, metric


def start(command, log, cwd=ROOT, fresh=False, **options):
    """Starts a command in a new session. One of ours is forked, as by `execute`."""
    command = list(map(str, command))
    with open(log, "a") as file, open(os.devnull) as nothing:
        if not (fresh or options) and fork_server.can_fork(command):
            return fork_server.fork(command, cwd, nothing, file, file)
        return subprocess.Popen(
            command, stdout=file, stderr=file, cwd=cwd, start_new_session=True, **options
        )


def wait_for(condition, *processes):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.003)


def last_step(run_dir):
    return max(metric(run_dir, "step"), default=0)


def kill_tree(process):
    for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
        member.kill()
    process.wait()
