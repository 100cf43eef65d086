"""Which attention kernel a model gets: a pure function of what it needs and of what the machine has."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Literal, NamedTuple

import torch
from packaging.version import Version
from torch.backends import cuda

from composer_ext.compat.attention import LATER_FLASH, activate_later_flash
from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.config.model import HFConfig, MPTConfig

Kernel = Literal["FA4", "FA3", "cudnn", "FA2", "grouped_sdpa", "varlen", "sdpa"]
TITLES: dict[Kernel, str] = {
    "FA4": "FlashAttention 4",
    "FA3": "FlashAttention 3",
    "cudnn": "cuDNN",
    "FA2": "flash-attn 2",
    "grouped_sdpa": "torch SDPA",  # which takes grouped keys and values as they are, with no copy for each head
    "varlen": "torch's variable-length FlashAttention",
    "sdpa": "torch SDPA",
}
# For each value of `attn_impl`, the kernels to try, fastest first. Plain SDPA comes after them all.
_ORDERS: dict[str, tuple[Kernel, ...]] = {
    "auto": ("FA4", "FA3", "cudnn", "FA2", "grouped_sdpa", "varlen"),
    "cudnn": ("cudnn", "FA2", "grouped_sdpa", "varlen"),
    "flash": ("FA2", "cudnn", "grouped_sdpa", "varlen"),
    "torch": ("grouped_sdpa",),
}
_HOPPER, _BLACKWELL = 9, 10
# A later FlashAttention's package, the GPUs that it is written for, and its widest head.
_LATER = {"FA3": ("flash-attn-3", _HOPPER, 256), "FA4": ("flash-attn-4", _BLACKWELL, 128)}
# The first release whose kernels are torch custom ops, which a compiled block needs.
_OLDEST_FLASH = Version("2.7")


@dataclass(frozen=True)
class Needs:
    """One kind of causal attention layer."""

    heads: int
    kv_heads: int
    head_width: int
    alibi: bool = False
    window: bool = False
    documents: bool = False
    softcap: bool = False
    dropout: bool = False

    def beyond(self, kernel: Kernel) -> list[str]:
        """What this kernel lacks. flash-attn 2 has all of it, and plain SDPA takes it as a dense mask."""
        named = {"ALiBi": self.alibi, "capped scores": self.softcap}
        if kernel in ("cudnn", "grouped_sdpa"):
            named |= {"a sliding window": self.window, "packed documents": self.documents}
        return [name for name, needed in named.items() if needed]


@dataclass(frozen=True)
class Machine:
    generation: int | None = None
    """The first number of the GPU's compute capability. None without a GPU."""
    flash: str | None = None
    """flash-attn's version."""
    later_flash: tuple[str, ...] = ()
    """Those of FA3 and FA4 that are installed and that this torch can call."""
    torch_accepts: tuple[str, ...] = ()
    """Those of SDPA's `cudnn` and `flash` backends that torch would run on the model's heads."""


class Choice(NamedTuple):
    """The kernel for a batch on a GPU, in 16 bits and without padding. Any other batch gets plain SDPA."""

    kernel: Kernel
    reason: str = ""
    """Why it is not a faster one, or the one that was asked for."""
    fused_on_gpu: bool = False
    """Whether this machine's GPU, or without one a Hopper with no further package, does without a dense mask."""

    def describe(self, needs: Needs, on_gpu: bool) -> str:
        plain = "plain matmuls, to cap the scores" if needs.softcap else TITLES["sdpa"]
        if not on_gpu:
            return f"{plain} (the other kernels need a GPU)"
        if self.kernel == "cudnn" and torch.are_deterministic_algorithms_enabled():
            return f"{plain} (cuDNN's backward is not deterministic)"
        if self.kernel == "sdpa" and (needs.alibi or needs.window or needs.documents):
            return f"{plain}, with a dense mask ({self.reason})"
        if self.kernel.endswith("sdpa"):
            return f"{plain} ({self.reason})"
        notes = filter(None, (self.reason, f"a batch in fp32 or with padding gets {plain}"))
        return f"{TITLES[self.kernel]} ({'; '.join(notes)})"


def choose(asked: str, needs: Needs, machine: Machine) -> Choice:
    order = _ORDERS[asked]
    obstacles = {kernel: next(_obstacles(kernel, needs, machine), None) for kernel in order}
    possible = [kernel for kernel in order if not obstacles[kernel]]
    kernel: Kernel = possible[0] if possible else "sdpa"
    if asked == "torch":
        return Choice(kernel, "as asked")
    if machine.generation is None:
        return Choice(kernel, "the other kernels need a GPU")
    passed_over = order[: order.index(kernel)] if kernel in order else order
    # A later FlashAttention is worth a mention only to those who have it.
    reasons = [obstacles[other] for other in passed_over if other in ("cudnn", "FA2", *machine.later_flash)]
    return Choice(kernel, "; ".join(filter(None, reasons)))


def _obstacles(kernel: Kernel, needs: Needs, machine: Machine) -> Iterator[str]:
    title = TITLES[kernel]
    if machine.generation is None:
        yield f"{title} needs a GPU"
    elif kernel == "FA2":
        yield from _flash_obstacles(needs, machine.flash, machine.generation)
    elif extras := needs.beyond(kernel):
        yield f"{title} is not used with {extras[0]}"
    elif kernel in ("grouped_sdpa", "varlen"):
        # SDPA pads a head to a multiple of 8, and the variable-length operation does not.
        if "flash" not in machine.torch_accepts or (kernel == "varlen" and needs.head_width % 8):
            yield "torch's flash backend does not take these heads"
    elif needs.dropout:
        # cuDNN has dropout, but rounds its rate to a multiple of 1/16.
        yield f"{title} is not used with attention dropout"
    elif kernel == "cudnn":
        if machine.generation not in (_HOPPER, _BLACKWELL):
            yield "cuDNN is used on Hopper and Blackwell"
        if "cudnn" not in machine.torch_accepts:
            yield "torch's cuDNN backend does not take these heads, or is switched off"
    else:
        _, generation, widest = _LATER[kernel]
        if kernel not in machine.later_flash:
            yield f"{title} is not installed"
        if machine.generation != generation:
            yield f"{title} is for another GPU"
        if needs.head_width > widest or needs.head_width % 8 or "flash" not in machine.torch_accepts:
            yield f"{title} does not take these heads"


def _flash_obstacles(needs: Needs, version: str | None, generation: int) -> Iterator[str]:
    if version is None:
        yield "flash-attn is not installed"
    elif Version(version) < _OLDEST_FLASH:
        yield f"flash-attn {version} is older than {_OLDEST_FLASH}"
    if needs.head_width > 256:
        yield "flash-attn takes heads up to 256 wide"
    if generation < 8:
        yield "flash-attn needs an Ampere GPU or a later one"
    if needs.softcap and needs.dropout:
        yield "flash-attn can't cap scores with dropout"


def this_machine(needs: Needs) -> Machine:
    if not torch.cuda.is_available():
        return Machine()
    later = tuple(name for name in LATER_FLASH if name in _LATER and _version(_LATER[name][0]))
    return Machine(torch.cuda.get_device_capability()[0], _version("flash-attn"), later, torch_accepts(needs, "cuda"))


def torch_accepts(needs: Needs, device: str) -> tuple[str, ...]:
    """torch knows best which heads its kernels take: that changes with its release, cuDNN's and the GPU."""
    query, key = (
        torch.empty(1, heads, 128, needs.head_width, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (needs.heads, needs.kv_heads)
    )
    call = cuda.SDPAParams(query, key, key, None, 0.5 if needs.dropout else 0.0, True, needs.heads != needs.kv_heads)
    checks = {"cudnn": cuda.can_use_cudnn_attention, "flash": cuda.can_use_flash_attention}
    return tuple(name for name, accepts in checks.items() if accepts(call))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def prepare(asked: str, needs: Needs) -> Choice:
    """Choose for this machine, and load the kernel. One that is installed but broken is an error."""
    machine = this_machine(needs)
    choice = choose(asked, needs, machine)
    if asked == "cudnn" and choice.kernel != "cudnn" and machine.generation is not None:
        warn(f"Attention runs on {TITLES[choice.kernel]}: {choice.reason}.", id="attention-fallback")
    try:
        if choice.kernel == "FA2":
            import flash_attn  # noqa: F401
        elif choice.kernel in _LATER:
            activate_later_flash(choice.kernel)
    except (ImportError, OSError, RuntimeError) as error:
        raise ComposerExtError(
            f"{TITLES[choice.kernel]} is installed but does not import.",
            str(error),
            "Rebuild it for this torch: for flash-attn 2, `composer-ext check` gives the command. To train without "
            "it, set model.attn_config.attn_impl=torch, or for a Hugging Face model "
            "model.use_flash_attention_2=false model.attn_implementation=sdpa.",
            id="flash-import",
        ) from None
    gpu = Machine(_HOPPER, torch_accepts=("cudnn", "flash")) if machine.generation is None else machine
    return choice._replace(fused_on_gpu=choose(asked, needs, gpu).kernel != "sdpa")


def mpt_needs(config: MPTConfig) -> Needs:
    options = config.attn_config
    return Needs(
        config.n_heads,
        config.kv_heads,
        config.head_width,
        alibi=options.alibi,
        window=options.sliding_window_size >= 0,
        documents=options.attn_uses_sequence_id,
        softcap=bool(options.attn_logit_softcapping),
        dropout=bool(options.attn_pdrop),
    )


def attention_variants(model_config: MPTConfig | HFConfig, documents: bool = False) -> dict[str, tuple[str, ...]]:
    """The name of each attention that can run this model on this machine, and the overrides that select it."""
    overrides: dict[str, tuple[str, ...]]
    if isinstance(model_config, MPTConfig):
        needs = mpt_needs(model_config)
        overrides = {asked: (f"model.attn_config.attn_impl={asked}",) for asked in _ORDERS}
    else:
        from composer_ext.train.models.hf_attention import has_our_attention, hf_needs
        from composer_ext.train.models.hf_config import load_config

        config = load_config(model_config)
        needs = replace(hf_needs(config.get_text_config()), window=False)
        values = {"auto": "null", "cudnn": "cudnn", "flash": "flash_attention_2", "torch": "sdpa"}
        if not has_our_attention(config, model_config):
            values = {"flash": "flash_attention_2", "torch": "null"}
        overrides = {
            asked: ("model.use_flash_attention_2=false", f"model.attn_implementation={value}")
            for asked, value in values.items()
        }
    needs = replace(needs, documents=needs.documents or documents)
    machine = this_machine(needs)
    variants: dict[str, tuple[str, ...]] = {}
    # Each kernel goes to the setting that names it. Only a later FlashAttention is left for `auto`.
    for asked in ("torch", "flash", "cudnn", "auto"):
        kernel = choose(asked, needs, machine).kernel
        if asked in overrides and (asked in ("torch", "auto") or kernel == _ORDERS[asked][0]):
            variants.setdefault(TITLES[kernel], overrides[asked])
    return variants
