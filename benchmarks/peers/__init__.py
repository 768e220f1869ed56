"""The other sides of benchmarks.speed and benchmarks.generation, given our own token ids."""
