"""Each kind of parallelism, applied to the unchanged model from outside."""
