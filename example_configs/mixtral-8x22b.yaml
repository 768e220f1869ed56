# 128 GPUs on 16 machines: sbatch --nodes 16 example_configs/train.slurm example_configs/mixtral-8x22b.yaml
model_id_or_path: mistralai/Mixtral-8x22B-Instruct-v0.1
run_dir: runs/mixtral-8x22b

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 8192
records_per_step: 2048
num_epochs: 2
parallel:
  pipeline: 8  # stages; each gathers only its own blocks' weights
optim:
  lr: 6e-5

eval_freq: 100
ckpt_freq: 100
