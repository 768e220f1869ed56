"""Runs that go on in the background, to be signalled or killed."""

import subprocess
import time

import psutil

from tests.support.launch import ROOT, metric


def start(command, log, **options):
    with open(log, "a") as file:
        return subprocess.Popen(
            command,
            stdout=file,
            stderr=file,
            cwd=options.pop("cwd", ROOT),
            start_new_session=True,
            **options,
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
