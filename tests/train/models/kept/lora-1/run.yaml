# 2.pt is this run after two of its four batches. It holds the base model's weights too.
run_name: kept
max_seq_len: 16
model:
  name: hf_causal_lm
  pretrained_model_name_or_path: base
  pretrained: false
  peft_config: {r: 2, lora_alpha: 6, target_modules: [q_proj, down_proj], modules_to_save: [norm]}
tokenizer: {name: bytes}
train_loader:
  name: finetuning
  dataset: {local: pairs.jsonl, packing_ratio: auto, shuffle: true, shuffle_seed: 5}
optimizer: {name: adamw, lr: 0.02}
scheduler: {name: constant}
max_duration: 4ba
global_train_batch_size: 1
device_train_microbatch_size: 1
precision: fp32
progress_bar: false
log_to_console: false
