"""The run folder: its lock and identity, checkpoints, metrics, trackers and report."""
