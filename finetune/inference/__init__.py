"""Runs saved models on the engine that trains: generation, log-probabilities and verification."""
