"""Loaded by llm-foundry through `code_paths`, for peers.py.

llm-foundry checkpoints only under FSDP, which it drops on one device. This callback applies the wrapper that Composer
would have applied, to the modules that the model itself selects.
"""

from composer import Callback, Logger, State
from llmfoundry.registry import callbacks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing


@callbacks.register_class("checkpoint_blocks")
class CheckpointBlocks(Callback):
    def init(self, state: State, logger: Logger) -> None:
        model = state.model.model
        apply_activation_checkpointing(model, check_fn=model.activation_checkpointing_fn)
        blocks = model.transformer.blocks
        if not all(type(block).__name__ == "CheckpointWrapper" for block in blocks):
            raise RuntimeError("Not every block was checkpointed.")
