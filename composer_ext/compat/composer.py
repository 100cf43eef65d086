"""Composer's private names. An attribute is read before it is written, so that a rename is an error."""

from typing import Any

from composer import State, Trainer
from composer.devices import Device
from composer.utils import checkpoint
from torch import nn

# Composer's documentation gives this mark to model authors. Both of its FSDPs put it before `fsdp_wrap_fn`.
_FSDP_MARK = "_fsdp_wrap"


def device_type_of(device: Device) -> str:
    """torch's name for Composer's device. Composer keeps the torch.device itself private."""
    return "cuda" if device.name == "gpu" else "cpu"


def set_precision_config(state: State, config: dict[str, Any] | None) -> None:
    """`State.precision_config` has no setter."""
    _exchange(state, "_precision_config", config)


def take_loaded_rng_state(trainer: Trainer) -> list[dict[str, Any]] | None:
    """The checkpoint's random state, which only the Trainer holds. It will then not restore that itself."""
    return _exchange(trainer, "_rng_state", None)


def weights_only_state(state: State) -> dict[str, Any]:
    """What `save_checkpoint` keeps with `weights_only`. It has no way to gather the state without writing it."""
    return {
        "model": state.get_model_state_dict(),
        "integrations": state._get_integrations_state_dict(),
        "metadata": state._get_state_metadata(),
    }


def write_checkpoint_file(gathered: dict[str, Any], path: str) -> None:
    """In the format that the name asks for: plain, compressed or tar."""
    checkpoint._write_checkpoint_file(gathered, path)


def has_fsdp_policy(module: nn.Module) -> bool:
    """Whether the module tells Composer's FSDP what to wrap."""
    return hasattr(module, "fsdp_wrap_fn") or hasattr(module, _FSDP_MARK)


def mark_fsdp_unit(module: nn.Module, is_unit: bool) -> None:
    vars(module)[_FSDP_MARK] = is_unit


def is_compiled_whole(state: State) -> bool:
    """All that `compile_config` leaves in the state is dynamo's wrapper as `forward`, which has no public mark."""
    from torch._dynamo.eval_frame import innermost_fn

    forward = state.model.forward
    return innermost_fn(forward) is not forward


def _exchange(owner: object, name: str, value: Any) -> Any:
    previous = getattr(owner, name)
    setattr(owner, name, value)
    return previous
