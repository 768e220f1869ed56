"""The checkpoint format, and how a run's checkpoints are found and compared."""
