"""The config's keys, and how a YAML file and flags become a checked config."""
