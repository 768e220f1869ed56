"""Modules that any backbone can be built from."""
