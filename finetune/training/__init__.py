"""A training run from start to end: the checks before it, its steps, and its loop."""
