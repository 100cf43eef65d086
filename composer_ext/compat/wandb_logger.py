"""Composer's logger for Weights & Biases, on current releases of wandb."""

import atexit

from composer import Logger, State, loggers
from composer.utils import dist


# Class names are keys in checkpoints, so this keeps Composer's.
class WandBLogger(loggers.WandBLogger):
    def init(self, state: State, logger: Logger) -> None:
        """Composer's calls `Run.get_url`, which wandb has removed. It keeps its settings in private attributes."""
        import wandb

        keywords = {**self._init_kwargs, "name": self._init_kwargs.get("name") or state.run_name}
        if not self._rank_zero_only:
            keywords.setdefault("group", keywords["name"])
            keywords["name"] = f"{keywords['name']}-rank{dist.get_global_rank()}"
        if self._enabled:
            run = wandb.init(**keywords)
            self.run_dir, self.run_url = run.dir, run.url
            self.entity, self.project = str(run.entity), str(run.project)
            atexit.register(self._set_is_in_atexit)
        # Every rank needs these to download a checkpoint.
        self.entity, self.project = dist.all_gather_object((self.entity, self.project))[0]
