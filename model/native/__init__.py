"""Our own Transformer, which serves every family in finetune/weights/families.py."""
