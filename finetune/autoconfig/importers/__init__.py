"""Converts another trainer's config to one of ours."""
