"""From a step's samples to each rank's micro-batches, by way of their prefix tree."""
