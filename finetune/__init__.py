"""shardtune: a LoRA fine-tuner. The commands are the interface; see docs/reference.md."""
