"""Model files in and out.

In memory, native tensors have Mistral's names and Hugging Face's RoPE layout.
"""
