"""What a run will need, worked out before it starts and without its device."""
