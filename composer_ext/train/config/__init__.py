"""The trainer YAML, read and validated. Nothing here imports torch."""
