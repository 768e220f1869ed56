"""Conversations and texts to tokens, as each model's own tokenizer and template make them."""
