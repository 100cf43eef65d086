"""Composer trains on with a NaN loss to the end of the run. This stops at once."""

import math

from composer import Callback, Logger, State

from composer_ext.errors import ComposerExtError


class StopOnDivergence(Callback):
    def batch_end(self, state: State, logger: Logger) -> None:
        # Already on the host and averaged over the ranks: it costs no wait, and all ranks stop together.
        loss = state.total_loss_dict["loss/train/total"]
        if not math.isfinite(loss):
            raise ComposerExtError(
                f"The loss is {loss} at batch {state.timestamp.batch.value}.",
                "Training has diverged, and the weights can't recover from it.",
                "Go back to an earlier checkpoint with a lower optimizer.lr, a longer warm-up or gradient_clipping. "
                "To see whether FP8 is the cause, rerun with algorithms.fp8_ckpt.fp8.backend=none.",
                id="not-finite",
            )
