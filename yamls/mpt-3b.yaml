# yaml-language-server: $schema=schema.json
# MPT with 2.7 billion parameters, in FP8. Sizes and schedule are llm-foundry's.
#   composer-ext check yamls/mpt-3b.yaml
#   composer scripts/train.py yamls/mpt-3b.yaml variables.data_local=PATH tokenizer.name=EleutherAI/gpt-neox-20b
variables:
  data_local: builtin  # Or a .txt or .jsonl file, a folder of them, or MDS shards.
  data_remote: null  # Where MDS shards stream from, into data_local.
  max_seq_len: 2048

run_name: mpt-3b
seed: 17
max_seq_len: ${variables.max_seq_len}

model:
  name: mpt_causal_lm
  init_device: meta
  d_model: 2560
  n_heads: 20
  n_layers: 32
  expansion_ratio: 4
  max_seq_len: ${max_seq_len}
  vocab_size: 50368
  attn_config:
    attn_impl: auto  # The fastest that is installed.
  ffn_config:
    ffn_act_fn: {name: gelu, approximate: tanh}  # Transformer Engine's fused feed-forward has only this GELU.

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
  mixed_precision: PURE

tokenizer:
  name: bytes  # Needs no download. For a real run take EleutherAI/gpt-neox-20b, which vocab_size is meant for.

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
  name: decoupled_adamw
  lr: 1.6e-4
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.0

scheduler:
  name: cosine_with_warmup
  t_warmup: 100ba
  alpha_f: 0.1

max_duration: 51500ba  # About 54 billion tokens.
global_train_batch_size: 512
device_train_microbatch_size: 8
precision: amp_bf16

eval_interval: 5000ba

progress_bar: true
# loggers: [wandb]
# callbacks: [speed_monitor, lr_monitor, memory_monitor, fp8_monitor]

# save_folder: runs/{run_name}
# save_interval: 1000ba
# save_num_checkpoints_to_keep: 2
# autoresume: true
