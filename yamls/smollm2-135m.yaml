# yaml-language-server: $schema=schema.json
# Fine-tuning SmolLM2-135M-Instruct on four chats, in FP8. It needs no GPU, and downloads 270 MB.
#   composer-ext train smollm2-135m
#   composer-ext export runs/smollm2-135m my-model
variables:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data_local: builtin  # The chats in yamls/chats.jsonl. For your own, also raise max_seq_len to fit the longest.

run_name: smollm2-135m
max_seq_len: 192

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}

algorithms:
  fp8_ckpt:
    fp8:
      backend: te
      fallback: emulated  # Where Transformer Engine can't run, do FP8's arithmetic in software.
    checkpoint:
      targets: none  # A model this small has the memory to keep its activations.
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0

tokenizer:
  name: ${variables.model}

train_loader:
  name: finetuning
  dataset:
    local: ${variables.data_local}
    shuffle: true
    packing_ratio: auto  # Fill each sample with conversations, which don't attend to each other.
    target_responses: all

optimizer:
  name: adamw
  lr: 1.0e-4
  weight_decay: 0.0

scheduler:
  name: constant

max_duration: 5ep
global_train_batch_size: 1
device_train_microbatch_size: 1
precision: amp_bf16

progress_bar: true

save_folder: runs/{run_name}
save_weights_only: true  # A third of the size, but training can't resume from it.
save_overwrite: true
