"""The host's memory and cores."""

import ctypes
import os
import resource
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def total_memory() -> int:
    """Returns the machine's memory in bytes, or a container's limit if that is lower."""
    total = psutil.virtual_memory().total
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    return min(total, int(limit)) if limit.isdigit() else total


def process_memory() -> tuple[int, int]:
    """Returns this process's resident bytes now, and their peak so far."""
    now = psutil.Process().memory_info().rss
    status = Path("/proc/self/status")
    if status.exists():  # unlike getrusage, this does not inherit the parent's peak
        peak_kib = status.read_text().split("VmHWM:")[1].split()[0]
        return now, int(peak_kib) * 1024
    return now, max(now, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def keep_freed_memory() -> None:
    """Stops glibc from returning a step's buffers to the kernel, only to fault them in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**25)
