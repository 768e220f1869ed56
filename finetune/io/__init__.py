"""Files, stores and the hub, and the user's own Python functions."""
