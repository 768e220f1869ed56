# torchrun --nproc-per-node 64 -m finetune.train example_configs/trn2.48xlarge.yaml
# On AWS's native stack. Read docs/hardware.md first, and docs/neuron.md for the set-up.
model_id_or_path: meta-llama/Llama-3.1-8B-Instruct
run_dir: runs/trn2.48xlarge

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

device: neuron
seq_len: 4096
records_per_step: 128
num_epochs: 2
log_freq: 10  # the host waits for the cores only at logged steps
parallel:
  tensor: 4
optim:
  lr: 1e-4

eval_freq: 100
ckpt_freq: 100
