"""Options, and the conversion and checkpointing of a model's blocks. Nothing here imports Composer."""
