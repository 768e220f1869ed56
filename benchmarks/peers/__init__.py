"""The other sides of benchmarks.speed. Each trains one epoch of our own token ids and targets."""
