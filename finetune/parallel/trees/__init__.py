"""A step's samples as one tree: which rank takes which part, and in which passes."""
