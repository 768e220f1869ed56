"""The export command: its arguments, and the upload to the Hugging Face hub."""

from finetune.export.command import FORMATS, GGUF_TYPES, export_to

__all__ = ["FORMATS", "GGUF_TYPES", "export_to"]
