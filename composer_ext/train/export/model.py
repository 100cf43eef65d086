"""The transformers model that a description stands for, on `meta`, and a reader for each of its tensors."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.compat.hf import IN_FP32
from composer_ext.errors import ComposerExtError, first_line
from composer_ext.train.export import lora, mpt
from composer_ext.train.export.description import Description
from composer_ext.train.models.hf_adapter import HFAdapter, first_names
from composer_ext.train.models.hf_config import load_config
from composer_ext.train.models.hf_weights import on_meta
from composer_ext.train.models.mpt import MPT

# Settings that training changes, and their values for generation.
_FOR_GENERATION = {"use_cache": True, "output_router_logits": False}


def build_skeleton(description: Description) -> Any:
    try:
        model = _on_meta(description, _config(description))
    except (ValueError, OSError, ImportError) as error:
        if "trust_remote_code" in str(error):
            cause = "The model needs its repository's own code, and a checkpoint alone never runs code."
            fix = "If you trust that code, give the run's YAML with --yaml, and set COMPOSER_EXT_TRUST_REMOTE_CODE=1."
        else:
            cause, fix = first_line(error), "Export with the release of transformers that trained it, or a later one."
        problem = f"transformers {transformers.__version__} can't build this model."
        raise ComposerExtError(problem, cause, fix, id="export-model-unknown") from None
    if description.adapters and (tied := _tied(model) & lora.changed_weights(description.adapters)):
        # An adapter on the embedding or the output layer changes only one of the two.
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
        model = _on_meta(description, model.config)
        if tied := tied & _tied(model):
            raise ComposerExtError(
                "The adapters can't be merged into this model.",
                f"They change `{min(tied)}`, which the model shares with another layer.",
                "Export them alone, with --adapter.",
                id="export-tied",
            )
    return model


def _config(description: Description) -> Any:
    if description.mpt:
        return mpt.equivalent_config(description.mpt)
    # transformers downloads and runs a kernel that one of these keys names.
    saved = json.loads(
        description.files["config.json"],
        object_hook=lambda keys: {key: value for key, value in keys.items() if "_implementation" not in key},
    )
    # transformers 4 would overlook keys that 5 has moved, such as the rotary positions'.
    if Version(written := saved["transformers_version"]).major > Version(transformers.__version__).major:
        raise ValueError(f"Its config was written by transformers {written}.")
    if description.trusted:
        own = load_config(description.trusted)
        config = type(own).from_dict(saved)
        config.name_or_path = own.name_or_path  # Where its code is.
        return config
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(saved), encoding="utf-8")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _on_meta(description: Description, config: Any) -> Any:
    for part in (config, config.get_text_config()):
        for key, value in _FOR_GENERATION.items():
            if hasattr(part, key):
                setattr(part, key, value)
    keywords = {"attn_implementation": "eager", "trust_remote_code": description.trusted is not None, **IN_FP32}
    return on_meta(partial(AutoModelForCausalLM.from_config, config, **keywords))


def _tied(model: Any) -> set[str]:
    pairs = first_names(dict(model.named_parameters(remove_duplicate=False))).items()
    return {name for pair in pairs if pair[0] != pair[1] for name in pair}


def readers_for(skeleton: Any, description: Description, weights: Mapping[str, Reader]) -> dict[str, Reader]:
    """From the trained model's tensors to the skeleton's, of which a tied one has only its first name."""
    if description.mpt:
        attention = description.mpt.attn_config.model_copy(update={"attn_impl": "torch"})
        with torch.device("meta"):
            trained = MPT(description.mpt.model_copy(update={"attn_config": attention}))
        weights = mpt.equivalent_weights(description.mpt, skeleton, _fitting(trained, weights))
    elif description.adapters:
        weights = lora.merged(description.adapters, {**weights, **with_shapes(description.adapters.trained, weights)})
    if not description.mpt and weights.keys() - skeleton.state_dict().keys():
        # A checkpoint from transformers 4 has the files' layout, where 5 stacks a mixture's experts.
        stored = HFAdapter(skeleton).from_files(weights)
        used = {key for it in stored.values() for key in it.keys}
        weights = {key: weights[key] for key in weights.keys() - used} | {key: it.read for key, it in stored.items()}
    return _fitting(skeleton, weights)


def _fitting(model: Any, weights: Mapping[str, Reader]) -> dict[str, Reader]:
    state = model.state_dict(keep_vars=True)
    if extra := sorted(weights.keys() - state.keys()):
        raise _mismatch(f"Only the checkpoint has `{extra[0]}` ({len(extra)} in all).")
    return with_shapes({name: state[name].shape for name in first_names(state).values()}, weights)


def with_shapes(shapes: Mapping[str, Sequence[int]], weights: Mapping[str, Reader]) -> dict[str, Reader]:
    """Readers for just these tensors, which check each one's shape."""
    if lacking := sorted(shapes.keys() - weights.keys()):
        raise _mismatch(f"The checkpoint lacks `{lacking[0]}` ({len(lacking)} in all).")

    def read(name: str) -> Tensor:
        tensor = weights[name]()
        if list(tensor.shape) != list(shapes[name]):
            raise _mismatch(
                f"`{name}` is {list(tensor.shape)} in the checkpoint and {list(shapes[name])} in the model."
            )
        return tensor

    return {name: partial(read, name) for name in shapes}


def _mismatch(cause: str) -> ComposerExtError:
    return ComposerExtError(
        "The checkpoint is not of this model.",
        cause,
        "With --yaml, give the YAML and the overrides that it was trained with. "
        "A checkpoint saved with `save_ignore_keys` may lack weights.",
        id="checkpoint-mismatch",
    )
