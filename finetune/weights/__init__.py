"""Reads base models and adapters from their files, and merges the two.

In memory, the native backbone's tensors have Mistral's names and Hugging Face's RoPE layout.
"""
