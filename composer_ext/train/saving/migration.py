"""Loading a sharded checkpoint that another release of torch wrote.

Composer asks the checkpoint for every key that the run's state has now. A newer torch has more of them: its
schedulers gained `_is_initial`, for one. A full checkpoint needs none of this, because each object reads its own part
of it and keeps its defaults for the rest.
"""

from typing import Any

from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, Metadata

from composer_ext.console import notice
from composer_ext.errors import warn
from composer_ext.optim.migration import expect_saved_moments

KeyPath = tuple[str | int, ...]

# Objects whose attributes are a library's own, and may grow between releases. None stands for any name or index.
_LIBRARY_OBJECTS = (
    ("state", "schedulers", None),
    ("state", "optimizers", None, "param_groups"),
    ("state", "scaler", None),
    ("state", "train_metrics", None),
    ("state", "eval_metrics", None, None),
)
# Composer writes these about the environment, and never reads them back.
_NEVER_READ = (("state", "metadata"), ("state", "integrations"))
# A run may start to use these, and the first release saved nothing of them.
_OPTIONAL = (("state", "callbacks", "EarlyStopper"),)
_WEIGHTS = ("state", "model")


class MigratingLoadPlanner(DefaultLoadPlanner):
    """A new attribute of a saved object keeps its initial value. Any other missing key is an error.

    Without `strict_weights`, a missing weight keeps its initial value too.
    """

    def __init__(self, strict_weights: bool) -> None:
        super().__init__(allow_partial_load=True)
        self._strict_weights = strict_weights

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        assert metadata is not None
        expect_saved_moments(state_dict, metadata)
        super().set_up_planner(state_dict, metadata, is_coordinator)

    def create_local_plan(self) -> LoadPlan:
        plan = super().create_local_plan()
        assert self.metadata is not None
        saved = self.metadata.planner_data
        saved_objects = set(map(_library_object, saved.values())) - {None}
        added, weights, lost = [], [], []
        for key, path in self.mappings.items():
            if key in saved or path[:2] in _NEVER_READ or path[:3] in _OPTIONAL:
                continue
            if _library_object(path) in saved_objects:
                added.append(key)
            elif path[:2] == _WEIGHTS and not self._strict_weights:
                weights.append(key)
            else:
                lost.append(key)
        if lost:
            # Not torch's words, "Missing key": on seeing those, Composer may load again and require no key at all.
            raise ValueError(f"It has no {lost[0]} ({len(lost)} missing in all).")
        if weights:
            warn(
                f"Weights that the checkpoint lacks keep their initial values: {weights[0]} ({len(weights)} in all).",
                id="weights-not-loaded",
            )
        if added:
            notice(f"The checkpoint predates these settings, which keep their initial values: {', '.join(added)}.")
        return plan


def _library_object(path: KeyPath) -> KeyPath | None:
    """The path of the object in `_LIBRARY_OBJECTS` that this is an attribute of."""
    for pattern in _LIBRARY_OBJECTS:
        if all(part in (None, key) for part, key in zip(pattern, path, strict=False)):
            return path[: len(pattern)]
    return None
