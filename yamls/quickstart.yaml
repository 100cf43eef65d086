# yaml-language-server: $schema=schema.json
# A small MPT on the built-in text, in FP8 with every block checkpointed. It needs no GPU and no network.
#   composer scripts/train.py yamls/quickstart.yaml
variables:
  data_local: builtin  # Or a .txt or .jsonl file, a folder of them, or MDS shards.

run_name: quickstart
max_seq_len: 64

model:
  name: mpt_causal_lm
  d_model: 128
  n_heads: 4
  n_layers: 2
  expansion_ratio: 4
  max_seq_len: ${max_seq_len}
  vocab_size: 256
  attn_config:
    attn_impl: flash
  init_config:
    emb_init_std: 0.02

algorithms:
  fp8_ckpt:
    fp8:
      backend: te
      fallback: emulated  # Where Transformer Engine can't run, do FP8's arithmetic in software.
    checkpoint:  # Every block, unless `targets` picks some.
      reentrant: false
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

tokenizer:
  name: bytes

train_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    split: train
    shuffle: true

eval_loader:
  name: text
  dataset:
    local: ${variables.data_local}
    split: val

optimizer:
  name: decoupled_adamw
  lr: 2.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.0

scheduler:
  name: cosine_with_warmup
  t_warmup: 10ba
  alpha_f: 0.1

max_duration: 150ba
global_train_batch_size: 16
device_train_microbatch_size: 16
precision: amp_bf16

eval_interval: 1dur
eval_subset_num_batches: 4

progress_bar: true
