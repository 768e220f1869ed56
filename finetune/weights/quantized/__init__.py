"""Dequantises published FP8, MXFP4 and bitsandbytes checkpoints as they are read."""
