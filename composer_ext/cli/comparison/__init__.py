"""`composer-ext compare`: bf16 against each FP8 backend and recipe."""
