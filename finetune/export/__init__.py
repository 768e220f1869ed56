"""The export command: writes PEFT, Hugging Face, Mistral, GGUF and Ollama files, and uploads."""

from finetune.export.command import FORMATS, GGUF_TYPES, export_to

__all__ = ["FORMATS", "GGUF_TYPES", "export_to"]
