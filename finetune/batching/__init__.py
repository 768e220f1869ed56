"""Turns a step's samples into each rank's micro-batches, by way of their prefix tree."""
