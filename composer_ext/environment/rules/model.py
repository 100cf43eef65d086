"""Rules on the model's layers."""

import shlex
from collections.abc import Iterable, Iterator

from composer_ext.core.fp8.abilities import alignment
from composer_ext.core.sizes import format_size
from composer_ext.environment.compatibility import data
from composer_ext.environment.facts import Facts
from composer_ext.environment.findings import Finding
from composer_ext.environment.run_spec import FP8_KEY, Layer, RunSpec

_ADD_FP8_CKPT = "Add `fp8_ckpt` (FP8Checkpointing) to the algorithms"


def shapes(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if not job.abilities.is_fp8 or job.layers is None:
        return
    multiple, fitting = alignment(job.recipe), _fitting(job)
    unfit = [layer for layer in job.layers if layer not in fitting]
    found = f"The {job.recipe} recipe needs widths that are multiples of {multiple}, unlike {_listed(unfit)}."
    resize = f"Make those widths multiples of {multiple}"
    if job.stock and not job.layers:
        message = "The precision is amp_fp8, which acts only on TE's layers, and the model has none."
        yield Finding("fp8-unused", "error", message, f"{_ADD_FP8_CKPT}: it converts the layers.")
    elif job.stock and unfit:
        yield Finding("layer-shape", "error", found, f"{resize}, or make them nn.Linear.")
    elif not job.layers:
        message = "No layer would run in FP8: `fp8.exclude` and `fp8.bf16_blocks` leave none."
        yield Finding("fp8-unused", "error", message, f"Narrow them, or {job.set_fp8('backend', 'none')}.")
    elif not fitting:
        yield Finding("fp8-unused", "error", f"No layer would run in FP8. {found}", f"{resize}.")
    elif unfit:
        yield Finding("layer-shape", "warning", f"{found} They stay out of FP8.", f"{resize}.")


def speed(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if not job.needs_fp8_gpu or not facts.on_gpu:
        return
    if job.abilities.needs_compiler and job.options.compile_keywords is None:
        message = "torchao's casts are fused only by torch.compile. Without it, FP8 is slower than bf16."
        yield Finding("torchao-eager", "warning", message, f"Set `{FP8_KEY}.compile=true`.")
    boxes, fitting = data()["too_small"]["rowwise" if job.recipe == "rowwise" else "tensorwise"], _fitting(job)
    small = [layer for layer in fitting if any(layer.in_features <= k and layer.out_features <= n for k, n in boxes)]
    if small:
        names = dict.fromkeys([*job.options.fp8.exclude, *(layer.name for layer in small)])
        exclude = shlex.quote(f"{FP8_KEY}.fp8.exclude=[{', '.join(map(repr, names))}]".replace("'", '"'))
        fix = f"set {exclude}" if len(small) < len(fitting) and not job.stock else job.set_fp8("backend", "none")
        message = f"By torchao's measurements on an H100, FP8 does not pay at the size of {_listed(small)}."
        yield Finding("layer-small", "warning", message, f"Measure it with `composer-ext compare YAML`, or {fix}")


def weight_copies(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    holds_copies = job.options.fp8.cache_weights or job.options.checkpoint.targets != "all"
    weights = sum(layer.in_features * layer.out_features * layer.count for layer in _fitting(job))
    if job.abilities.caches_weights and holds_copies and weights:
        message = (
            "FP8 saves no memory on weights. TE keeps an FP8 copy and its transpose beside each one that is cached "
            f"or not checkpointed: by estimate, up to {format_size(2 * weights)} more on each GPU."
        )
        yield Finding("fp8-memory", "info", message, "See what fits: composer-ext plan YAML")


def stock_fp8(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if not job.stock or not job.layers:
        return
    if job.stock.torch_checkpoint:
        message = "torch's checkpoint would recompute TE's layers outside FP8: it raises, or gives wrong gradients."
        yield Finding("torch-checkpoint", "error", message, f"{_ADD_FP8_CKPT}: it uses TE's checkpoint.")
    if job.stock.sharded_save:
        message = "TE's `_extra_state` changes size once FP8 has run, so a sharded checkpoint may fail to load."
        yield Finding("te-extra-state", "warning", message, f"{_ADD_FP8_CKPT}, or use `state_dict_type: full`.")


def _fitting(job: RunSpec) -> list[Layer]:
    return [layer for layer in job.layers or () if layer.fits(alignment(job.recipe))]


def _listed(layers: Iterable[Layer]) -> str:
    return ", ".join(f"{layer.name} ({layer.in_features} → {layer.out_features})" for layer in layers)
