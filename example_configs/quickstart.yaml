# Teaches a small model to turn a support message into a JSON ticket. Runs on a laptop.
# The data is model-written. The validation set uses wordings that training never sees.
model_id_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
run_dir: runs/quickstart

data:
  instruct_data: example_configs/demo/train.jsonl
  eval_instruct_data: example_configs/demo/eval.jsonl

seq_len: 320
records_per_step: 8  # the global batch size
num_epochs: 1
checkpoint: false  # no gradient checkpointing
optim:
  lr: 1.5e-3
  schedule: constant
