# 128k tokens of a hybrid on eight 80 GiB GPUs: finetune train example_configs/qwen3.5-27b-128k.yaml --devices 8
# For its fast recurrent kernels: pip install flash-linear-attention
model_id_or_path: Qwen/Qwen3.5-27B
run_dir: runs/qwen3.5-27b-128k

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
