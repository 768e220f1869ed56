"""A file for each format that models and adapters are written in."""
