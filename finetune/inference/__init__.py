"""Evaluation, generation and verification, on the engine that trains."""
