"""A run from start to end: the checks before it, its loop, and what it minimises."""
