# yaml-language-server: $schema=schema.json
# Continued pretraining of Qwen3-8B, a dense Llama-like model, in FP8 on 8 H100s.
#   composer-ext check yamls/qwen3-8b.yaml --gpu h100 --world-size 8
#   composer scripts/train.py yamls/qwen3-8b.yaml variables.data_local=PATH
variables:
  model: Qwen/Qwen3-8B-Base  # Or another model, such as meta-llama/Llama-3.1-8B, or a folder.
  data_local: builtin  # Or files of text, a folder of them, or MDS shards.
  data_remote: null  # Where MDS shards stream from, into data_local.

run_name: qwen3-8b
seed: 17
max_seq_len: 8192

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  init_device: meta

algorithms:
  fp8_ckpt:  # Every option is in docs/options.md.
    fp8:
      backend: te
    budget: auto  # Recompute only what this GPU's memory calls for. With null, every block is checkpointed.
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

fsdp_config:
  sharding_strategy: FULL_SHARD
  state_dict_type: sharded

tokenizer:
  name: ${variables.model}

train_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    remote: ${variables.data_remote}
    split: train
    shuffle: true

eval_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    remote: ${variables.data_remote}
    split: val

optimizer:
  name: adamw
  lr: 3.0e-5
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.1

scheduler:
  name: warmup_stable_decay
  t_warmup: 100ba
  t_decay: 0.2dur
  alpha_f: 0.1

max_duration: 2500ba  # About 5 billion tokens.
global_train_batch_size: 256
device_train_microbatch_size: 1
precision: amp_bf16

eval_interval: 500ba

progress_bar: true
# loggers: [wandb]
# callbacks: [speed_monitor, lr_monitor, memory_monitor, fp8_monitor]

# save_folder: runs/{run_name}
# save_interval: 250ba
# save_num_checkpoints_to_keep: 2
# autoresume: true
