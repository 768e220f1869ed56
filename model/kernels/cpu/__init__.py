"""Float32 kernels in C++. Without a compiler, PyTorch's operators do the same work more slowly."""
