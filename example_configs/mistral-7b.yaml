# torchrun --nproc-per-node N -m finetune.train example_configs/mistral-7b.yaml
# A folder in Mistral's own format works in place of the id.
model_id_or_path: mistralai/Mistral-7B-Instruct-v0.3
run_dir: runs/mistral-7b

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 8192
records_per_step: 32
num_epochs: 2
lora:
  rank: 64
optim:
  lr: 6e-5

eval_freq: 100
ckpt_freq: 100
