"""`make gpu-check`. Each measurement has a process of its own, so one fault spoils no other."""
