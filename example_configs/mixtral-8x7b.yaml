# Mixtral on one machine with four or eight 80 GiB GPUs. Every expert gets adapters; the router stays frozen.
model_id_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
run_dir: runs/mixtral-8x7b

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 8192
records_per_step: 64
num_epochs: 2
parallel:
  expert: 4  # tokens travel to the experts' GPUs; on eight, use 8
optim:
  lr: 6e-5

eval_freq: 100
ckpt_freq: 100
