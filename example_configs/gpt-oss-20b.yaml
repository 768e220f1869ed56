# gpt-oss on one 80 GiB GPU. Its FP4 experts are held in bfloat16; with quantize: nf4 it fits 24 GiB.
model_id_or_path: openai/gpt-oss-20b
run_dir: runs/gpt-oss-20b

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
