import gc

# Collecting among the objects that torch and transformers import takes a fifth of a start.
gc.set_threshold(100_000)
