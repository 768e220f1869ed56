# Qwen3.5's language model on two 80 GiB GPUs. For its fast recurrent kernels: pip install flash-linear-attention
model_id_or_path: Qwen/Qwen3.5-27B
run_dir: runs/qwen3.5-27b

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
