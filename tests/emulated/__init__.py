"""The CUDA path on a machine with no card. `make test-cuda-emulated` runs these.

Inductor generates the code that it would for a named card. Its Triton kernels are then run by
Triton's interpreter, compiled to that card's binaries, or only counted. This leans on PyTorch's and
Triton's internals, so both are pinned.
"""
