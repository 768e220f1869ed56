"""shardtune: a LoRA fine-tuner. The commands are the interface; see docs/reference.md."""

import os

# By default, PyTorch's OpenMP threads spin for milliseconds when they wait. Beside another busy
# process, they then keep the thread that they wait for off its core, and a step takes many times
# as long. OpenMP reads this once, as torch is imported, so it stands where every command begins.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
