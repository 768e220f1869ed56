"""The arithmetic that is written by hand for speed or memory, with its gradients."""
