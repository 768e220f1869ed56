"""`extend-model-vocab`: new tokens from a file or a corpus, and their first rows."""
