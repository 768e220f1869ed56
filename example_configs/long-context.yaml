# 128k tokens on 8 GPUs: sbatch --nodes 1 example_configs/train.slurm example_configs/long-context.yaml
model_id_or_path: meta-llama/Llama-3.1-8B-Instruct
run_dir: runs/long-context

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 131072
records_per_step: 4
num_epochs: 1
parallel:
  context: 8  # each sample's tokens are split over the GPUs
optim:
  lr: 1e-4

eval_freq: 100
ckpt_freq: 100
