"""The forms of record: messages, prompt and completion, preference pairs, and text."""
