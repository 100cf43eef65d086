"""The keys of the `hf_checkpointer` callback: llm-foundry's, and `fp8`. Nothing here imports torch."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import ValidationError

from composer_ext.core.unsupported import left_to_foundry
from composer_ext.core.validation import Problem, Section, any_case, problems_in, under
from composer_ext.train.config.checkpoint_names import MLFLOW_IDS, placeholders
from composer_ext.train.config.fields import Interval, Template

NAME = "hf_checkpointer"
_REGISTRY = "MLflow's model registry"


class CheckpointerOptions(Section):
    save_folder: Template
    """Exports go under `huggingface/` in this folder, on disk or in an object store."""
    save_interval: Interval
    """Time between exports. There is one at the end too."""
    huggingface_folder_name: Template = "ba{batch}"
    """The name of each export's folder."""
    precision: Annotated[str, any_case("float32", "bfloat16", "float16")] | None = None
    """What weights are stored in. When null: float32, or with `fp8` bfloat16."""
    fp8: bool = False
    """Store the blocks' matrices in block-scaled FP8. Adapters are then merged."""
    overwrite: bool = True
    """Replace an export of the same name."""
    flatten_imports: Annotated[Any, left_to_foundry("exports with MPT's own code", ["llmfoundry"])] = None
    mlflow_registered_model_name: Annotated[Any, left_to_foundry(_REGISTRY)] = None
    mlflow_logging_config: Annotated[Any, left_to_foundry(_REGISTRY, {})] = None
    final_register_only: Annotated[Any, left_to_foundry(_REGISTRY, False)] = None
    register_wait_seconds: Annotated[Any, left_to_foundry(_REGISTRY, 7200)] = None

    def conflicts(self) -> Iterator[Problem]:
        for key in ("save_folder", "huggingface_folder_name"):
            for name in sorted({*placeholders(getattr(self, key))} & {*MLFLOW_IDS}):
                yield key, f"`{{{name}}}` is filled in only for checkpoints. Write the id itself."


def export_problems(callbacks: Mapping[str, Any], only_hf_checkpoint: bool) -> Iterator[Problem]:
    if NAME in callbacks:
        try:
            CheckpointerOptions.model_validate(callbacks[NAME])
        except ValidationError as error:
            yield from under(f"callbacks.{NAME}", problems_in(error))
    elif only_hf_checkpoint:
        yield "only_hf_checkpoint", f"This needs `callbacks.{NAME}`."
