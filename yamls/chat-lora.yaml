# yaml-language-server: $schema=schema.json
# Chat fine-tuning of Qwen3-8B with LoRA, on one H100 or more. The frozen model runs in FP8, and the adapters in bf16.
#   composer scripts/train.py yamls/chat-lora.yaml variables.data_local=PATH
#   composer-ext export runs/chat-lora FOLDER --precision bfloat16  # Or --adapter, for the adapters alone.
variables:
  model: Qwen/Qwen3-8B  # Or another model with a chat template, or a folder.
  data_local: chats.jsonl  # Your conversations, in the form of yamls/chats.jsonl. docs/data.md has other forms.

run_name: chat-lora
seed: 17
max_seq_len: 4096

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  init_device: meta
  peft_config:
    r: 16
    lora_alpha: 32
    target_modules: all-linear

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
  name: finetuning
  dataset:
    local: ${variables.data_local}
    split: train  # Where the data has no splits, every tenth conversation is held out.
    shuffle: true
    packing_ratio: auto  # Fill each sample with conversations, which don't attend to each other.
    target_responses: all

eval_loader:
  name: finetuning
  dataset:
    local: ${variables.data_local}
    split: val
    packing_ratio: auto
    target_responses: all

optimizer:
  name: adamw
  lr: 2.0e-4
  weight_decay: 0.0

scheduler:
  name: cosine_with_warmup
  t_warmup: 0.03dur
  alpha_f: 0.1

max_duration: 2ep
global_train_batch_size: 8
device_train_microbatch_size: 1
precision: amp_bf16

eval_interval: 1ep

progress_bar: true
# loggers: [wandb]

save_folder: runs/{run_name}
save_interval: 500ba
save_num_checkpoints_to_keep: 1
autoresume: true
