# 64 GPUs on 8 machines: sbatch --nodes 8 example_configs/train.slurm example_configs/llama-70b.yaml
model_id_or_path: meta-llama/Llama-3.1-70B-Instruct
run_dir: runs/llama-70b

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 8192
records_per_step: 512
num_epochs: 2
parallel:
  replicate: 8  # weights are gathered within a machine; only adapter gradients cross between them
optim:
  lr: 1e-4

eval_freq: 100
ckpt_freq: 100
