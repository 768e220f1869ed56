"""One rank's part of the model on its device: loading it, running it, and updating it."""
