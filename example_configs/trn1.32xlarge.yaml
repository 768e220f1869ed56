# torchrun --nproc-per-node 32 -m finetune.train example_configs/trn1.32xlarge.yaml
# The weights are sharded over the cores. Read docs/hardware.md first, and docs/neuron.md for
# the SDK that it needs and the limits of parallel.tensor.
model_id_or_path: meta-llama/Llama-3.1-8B-Instruct
run_dir: runs/trn1.32xlarge

data:
  instruct_data: data/train.jsonl
  eval_fraction: 0.02

device: xla
seq_len: 2048
records_per_step: 256
num_epochs: 2
log_freq: 10  # the host waits for the cores only at logged steps
optim:
  lr: 1e-4

eval_freq: 100
ckpt_freq: 100
