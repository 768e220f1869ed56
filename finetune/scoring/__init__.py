"""`evaluate`: scores checkpoints beside their base."""
