# Qwen3-VL on one 80 GiB GPU, with records such as {"image": "scans/1.png", "question": "...", "answer": "..."}.
# The frozen tower runs once for each image. `finetune plan` says how much disk its features take.
model_id_or_path: Qwen/Qwen3-VL-32B-Instruct
run_dir: runs/qwen3-vl-32b

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

processor_kwargs:
  max_pixels: 1048576  # at most 1,024 tokens an image. The model's own limit is 16 times that.
quantize: int8

seq_len: 4096
records_per_step: 32
num_epochs: 2
optim:
  lr: 1e-4

eval_freq: 100
ckpt_freq: 100
