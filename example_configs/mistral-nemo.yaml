# QLoRA: Mistral Nemo on one 24 GiB GPU. Needs the nf4 extra. With more memory, remove quantize.
model_id_or_path: mistralai/Mistral-Nemo-Instruct-2407
run_dir: runs/mistral-nemo

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 4096
records_per_step: 16
num_epochs: 2
quantize: nf4
optim:
  lr: 1e-4

eval_freq: 100
ckpt_freq: 100
