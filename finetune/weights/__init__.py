"""Model files in and out. In memory, tensors have Mistral's names and Hugging Face's RoPE layout."""
