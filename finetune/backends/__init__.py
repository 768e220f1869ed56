"""Devices: what each is like, and how it starts. Only this package tells them apart by name."""
