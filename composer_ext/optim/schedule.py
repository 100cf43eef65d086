"""The warmup-stable-decay schedule."""

import math
from collections.abc import Callable

from composer import State, Time
from composer.optim import ComposerScheduler

from composer_ext.compat.schedules import convert_time
from composer_ext.errors import ComposerExtError, did_you_mean

# From the share of the decay that is done, the share of the fall that is still to come.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


class WarmupStableDecayScheduler(ComposerScheduler):
    """Rises from 0 over `t_warmup`, stays at the peak, and falls to `alpha_f` of it over the run's last `t_decay`.

    Where the warm-up and the decay overlap, the lower rate holds.
    """

    def __init__(
        self, t_warmup: str | Time, t_decay: str | Time, alpha_f: float = 0.0, decay_type: str = "linear"
    ) -> None:
        if decay_type not in DECAYS:
            raise ValueError(f"`{decay_type}` is no decay_type. {did_you_mean(decay_type, DECAYS)}")
        if not 0 <= alpha_f <= 1:
            raise ValueError(f"alpha_f is a share of the peak rate, from 0 to 1, and not {alpha_f}.")
        self.t_warmup, self.t_decay, self.alpha_f, self.decay_type = t_warmup, t_decay, alpha_f, decay_type

    def __call__(self, state: State, ssr: float = 1.0) -> float:
        # The Trainer has already multiplied max_duration by `ssr`.
        warmup, end = convert_time(self.t_warmup, state), convert_time("1dur", state)
        decay = convert_time(self.t_decay, state, ssr)
        if decay.unit != end.unit:
            raise ComposerExtError(
                f"scheduler.t_decay: {self.t_decay} can't be counted back from max_duration: {state.max_duration}.",
                "Their units differ.",
                "Give both in one unit, or give a share of the run, as in scheduler.t_decay=0.1dur.",
                id="schedule-units",
            )
        rising = state.timestamp.get(warmup.unit).value / warmup.value if warmup.value else 1.0
        left = max(end.value - state.timestamp.get(end.unit).value, 0)
        done = 1 - left / decay.value if left < decay.value else 0.0
        return min(rising, self.alpha_f + (1 - self.alpha_f) * DECAYS[self.decay_type](done))
