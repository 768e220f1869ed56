"""The CUDA path on a machine with no GPU. `make test-cuda-emulated` runs these.

Inductor generates the code that it would for a named GPU. Its Triton kernels are then run by
Triton's interpreter, compiled to that GPU's binaries, or only counted. This leans on PyTorch's and
Triton's internals, so both are pinned.
"""
