# Every later release must read this file, and resume the checkpoints beside it. Do not edit.
variables:
  kind: full
run_name: kept
seed: 5
max_seq_len: 16

model:
  name: mpt_causal_lm
  init_device: meta
  d_model: 16
  n_heads: 2
  n_layers: 1
  no_bias: true
  max_seq_len: ${max_seq_len}
  vocab_size: 256

algorithms:
  fp8_ckpt:
    fp8: {backend: emulated, recipe: tensorwise}
    checkpoint: {targets: all, reentrant: true}
    check: false
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

tokenizer:
  name: bytes
train_loader:
  name: text
  dataset: {local: text.txt, shuffle: true}

optimizer: {name: decoupled_adamw, lr: 1.0e-2, betas: [0.9, 0.95]}
scheduler: {name: constant_with_warmup, t_warmup: 1ba}
max_duration: 6ba
global_train_batch_size: 4
device_train_microbatch_size: 2
precision: fp32

fsdp_config:
  sharding_strategy: FULL_SHARD
  state_dict_type: ${variables.kind}

save_folder: ${variables.kind}
autoresume: true
log_to_console: false
