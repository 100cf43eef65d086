# The keys that llm-foundry's pretraining YAMLs use, at a size for tests.
variables:
  data_local: ./some-dataset
  data_remote:
  max_seq_len: 16
  global_seed: 3
  run_name:
max_seq_len: ${variables.max_seq_len}
run_name: ${variables.run_name}
seed: ${variables.global_seed}
model:
  name: mpt_causal_lm
  init_device: meta
  d_model: 32
  n_heads: 2
  n_layers: 2
  expansion_ratio: 2
  max_seq_len: ${variables.max_seq_len}
  vocab_size: 272
  fc_type: te
  attn_config: {attn_impl: flash}
tokenizer:
  name: bytes
  kwargs: {model_max_length: "${variables.max_seq_len}"}
train_loader:
  name: text
  dataset: &dataset
    local: ${variables.data_local}
    remote: ${variables.data_remote}
    split: train
    shuffle: true
    max_seq_len: ${variables.max_seq_len}
    shuffle_seed: ${variables.global_seed}
  drop_last: true
  num_workers: 1
eval_loader:
  name: text
  dataset: {<<: *dataset, split: val, shuffle: false}
  drop_last: false
  num_workers: 0
scheduler: {name: cosine_with_warmup, t_warmup: 1ba, alpha_f: 0.1}
optimizer: {name: decoupled_adamw, lr: 1e-2, betas: [0.9, 0.95], eps: 1e-08, weight_decay: 0.0}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
max_duration: 4ba
eval_interval: 2ba
eval_first: false
eval_subset_num_batches: 2
global_train_batch_size: 4
device_eval_batch_size: 2
device_train_microbatch_size: 2
precision: amp_fp8
autoresume: false
dist_timeout: 300
expandable_segments: true
fsdp_config:
  sharding_strategy: FULL_SHARD
  mixed_precision: PURE
  activation_checkpointing: true
  activation_checkpointing_reentrant: true
  activation_cpu_offload: false
  limit_all_gathers: true
  verbose: false
progress_bar: false
log_to_console: true
console_log_interval: 1ba
callbacks:
  speed_monitor: {window_size: 2}
  lr_monitor: {}
  memory_monitor: {}
  runtime_estimator: {}
