# 64 GPUs on 8 machines: sbatch --nodes 8 example_configs/train.slurm example_configs/mixtral-8x22b.yaml
model_id_or_path: mistralai/Mixtral-8x22B-Instruct-v0.1
run_dir: runs/mixtral-8x22b

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 8192
records_per_step: 256
num_epochs: 2
parallel:
  expert: 8  # each GPU keeps one expert of every block, and tokens travel to it
  replicate: 8  # each machine has a whole model; only adapter gradients cross between them
optim:
  lr: 6e-5

eval_freq: 100
ckpt_freq: 100
