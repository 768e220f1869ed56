"""Starts Python commands by forking a process that has already imported torch and transformers.

A fresh interpreter spends five seconds on those imports, and so does each rank. A forked one is
still a process of its own, with its own session, signals, environment, files and exit status, and
it imports our packages itself. torchrun runs as it is, except that it forks its ranks too.

A fork can't show what a command imports or prints as it starts, or how the interpreter shuts down,
and forks share one hash seed. A test of such things passes `fresh=True` to `execute` or `start`.

This file is also the server's program, so it imports nothing from this repository.
"""

import atexit
import gc
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe

PRELOADED = [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.run",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "mistral_common.tokens.tokenizers.mistral",
    "matplotlib.figure",
    "matplotlib.backends.backend_svg",
    "tensorboard.summary.writer.record_writer",
    "rich.progress",
    "simple_parsing",
]
# The interpreter or those libraries read variables with these prefixes once, as they load.
READ_ON_IMPORT = ("PYTHON", "LD_", "MALLOC_", "OMP_", "HF_", "TRANSFORMERS_", "MPL", "XDG_", "HOME")
FIRST_ENVIRONMENT = dict(os.environ)


# In the tests' process


def can_fork(command):
    """Returns whether a fork would run `command` as a fresh interpreter would."""

    def read_on_import(environment):
        return {name: environment[name] for name in environment if name.startswith(READ_ON_IMPORT)}

    return (
        command[:2] == [sys.executable, "-m"]
        and command[2].startswith(("finetune.", "utils.", "tests.", "torch.distributed.run"))
        and read_on_import(os.environ) == read_on_import(FIRST_ENVIRONMENT)
        # That runs torchrun in a thread, and a rank forked from there would not exit cleanly.
        and "--devices" not in command
        and sys.platform == "linux"
        # With these, importing torch or transformers already prepares a device.
        and not find_spec("torch_xla")
        and not find_spec("triton")
    )


def fork(command, cwd, stdin, stdout, stderr):
    """Starts `command` in a new session, with three open files as its standard streams."""
    ours, theirs = Pipe()
    with theirs:
        files = [file.fileno() for file in (theirs, stdin, stdout, stderr)]
        socket.send_fds(_server(), [b"."], files)
    ours.send((command, str(cwd), dict(os.environ)))

    def status():
        if ours.poll():
            with ours:
                return ours.recv()

    return Process(command, ours.recv(), status)


@cache
def _server():
    """Returns a socket to the server, which ends when that is closed."""
    ours, theirs = socket.socketpair()
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=FIRST_ENVIRONMENT,
        )
    with server.stderr:
        said = server.stderr.read().decode()
    assert said.endswith("ready"), f"The fork server did not start:\n{said}"
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


class Process:
    """The part of `subprocess.Popen` that the tests and torchrun use."""

    def __init__(self, command, pid, status):
        """`status()` returns None while the process runs, and then its exit status, once."""
        self.args = command
        self.pid = pid
        self.returncode = None
        self._status = status

    def poll(self):
        if self.returncode is None:
            self.returncode = self._status()
        return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


# In the server and its children


def _serve():
    gc.disable()
    for name in PRELOADED:
        import_module(name)
    del sys.modules["torch.distributed.run"]  # or running it as a program would warn
    gc.freeze()
    gc.enable()
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    SubprocessHandler._popen = lambda _, command, environment: _fork_command(command, environment)
    print("ready", end="", file=sys.stderr, flush=True)
    os.dup2(1, 2)
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so nobody has to wait for the supervisors
    while files := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            try:
                _supervise(*files)
            finally:
                os._exit(0)
        for file in files:
            os.close(file)


def _supervise(connection, *streams):
    """Starts one command, and reports its pid and then its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    test = Connection(connection)
    command, cwd, environment = test.recv()
    os.chdir(cwd)
    process = _fork_command(command, environment)
    test.send(process.pid)
    while process.poll() is None:
        if test.poll(0.01):  # the test has failed or was interrupted, and has let go of it
            process.terminate()
            return
    test.send(process.returncode)


def _fork_command(command, environment):
    pid = os.fork()
    if not pid:
        exit_status = 1
        try:
            _detach(environment)
            exit_status = _run(command[1:])
        finally:
            os._exit(exit_status)

    def status():
        ended, code = os.waitpid(pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(code) if ended else None

    return Process(command, pid, status)


def _detach(environment):
    """Drops what a fresh interpreter would not have inherited."""
    import numpy
    import torch

    os.setsid()
    gc.freeze()  # or collecting one of torchrun's objects might close a descriptor that is reused
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    numpy.random.seed()
    torch.seed()


def _run(arguments):
    """Does what `python ARGUMENTS` does, up to the atexit handlers. Returns the exit status."""
    if arguments[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        arguments = arguments[1:]
    status = 0
    try:
        if arguments[0] == "-m":
            sys.argv = list(arguments[1:])
            sys.path.insert(0, os.getcwd())
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(arguments)
            sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    _serve()
