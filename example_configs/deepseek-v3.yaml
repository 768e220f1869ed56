# 64 GPUs of 80 GiB on 8 machines: sbatch --nodes 8 example_configs/train.slurm example_configs/deepseek-v3.yaml
# Its FP8 weights are held in bfloat16.
model_id_or_path: deepseek-ai/DeepSeek-V3
run_dir: runs/deepseek-v3

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

seq_len: 8192
records_per_step: 256
num_epochs: 2
parallel:
  expert: 64  # each GPU keeps 4 of a block's 256 experts, and tokens travel to them
optim:
  lr: 1e-4

eval_freq: 100
ckpt_freq: 100
