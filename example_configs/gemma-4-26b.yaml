# Gemma 4 with experts on two 80 GiB GPUs. Every expert gets adapters; the router and the multimodal towers stay frozen.
model_id_or_path: google/gemma-4-26B-A4B-it
run_dir: runs/gemma-4-26b

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 4096
records_per_step: 32
num_epochs: 2
optim:
  lr: 1e-4

eval_freq: 100
ckpt_freq: 100
