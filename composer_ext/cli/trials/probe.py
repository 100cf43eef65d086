"""`--probe`: a few real steps of the YAML's own blocks, at their real width, on the real backend."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.cli.trials.isolated import failure
from composer_ext.cli.trials.miniature import FEW_BLOCKS, Sizes, names_a_block
from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.options import Options
from composer_ext.core.transform import compare_fused_blocks, transform
from composer_ext.environment.collect import collect
from composer_ext.environment.facts import TE, Import
from composer_ext.environment.findings import Finding
from composer_ext.environment.gate import compiled_if_possible
from composer_ext.environment.import_trial import loaded_libraries
from composer_ext.environment.rules.hardware import duplicate_libraries
from composer_ext.environment.run_spec import FP8_KEY, RunSpec
from composer_ext.train.config.run import RunConfig
from composer_ext.train.models.build import build_model

_STEPS, _MICROBATCHES = 2, 2
_VOCABULARY = 256
# Relative errors. Rounding both operands to e4m3 costs a layer's output about 4%, and bf16 about 0.3%. An e5m2
# gradient costs the weight's gradient about 6%. Through softmax, these grow to about 20% in the whole gradient.
_LEAST_FP8_ERROR, _MOST_OUTPUT_ERROR, _MOST_WEIGHT_ERROR, _MOST_GRADIENT_ERROR = 0.01, 0.10, 0.15, 0.50
# The compiler may add up a recompute's sums in another order than the forward's. docs/checkpointing.md has the figures.
_MOST_COMPILED_ERROR = 1e-2
_REPORT_IT = "Do not train on this set-up. Mend any other finding, or try another backend or recipe."


@dataclass
class Steps:
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    """Those of the last step, which depend on the updates before it."""
    output_errors: list[float] = field(default_factory=list)
    weight_errors: list[float] = field(default_factory=list)
    """For each FP8 layer, how far its output and its weight's gradient are from a plain matmul's."""
    layer_calls: int = 0
    fused_layers: int = 0
    attention: str = ""

    @property
    def lacking(self) -> list[str]:
        return [name for name, gradient in self.gradients.items() if gradient is None or not gradient.isfinite().all()]


@contextmanager
def _deterministic() -> Iterator[None]:
    """Otherwise a GPU's attention adds up gradients in an order that varies, and no two runs are equal."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@_deterministic()
def probe(config: RunConfig, options: Options) -> list[Finding]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes = Sizes(config.model)
    settings = sizes.resized(depth=FEW_BLOCKS, vocabulary=_VOCABULARY)
    model = build_model(type(config.model).model_validate(settings), meta=False, eos_token_id=0).to(device)
    if device.type == "cuda":
        options = compiled_if_possible(options, model)
    shape = (_STEPS, _MICROBATCHES, 1, min(config.max_seq_len, 1024 if device.type == "cuda" else 64))
    tokens = torch.randint(_VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).to(device)

    def steps(fp8: Mapping[str, Any] | None = None, *, by_layer: bool = False, **changes: Any) -> Steps:
        probed = _probed(options, fp8 or {}, changes)
        return _train(copy.deepcopy(model), probed, config.precision_config, tokens, by_layer)

    try:
        compare_fused_blocks(model, _probed(options, {}, {}), load_backend(options, None), device)
        plain = steps(by_layer=not options.fp8.fuses)
        # A fused layer's parts have no outputs of their own to measure.
        by_layer = steps({"fuse": False}, by_layer=True) if options.fp8.fuses else plain
        # What variation is left on a GPU is measured, so that it is not blamed on the checkpoint.
        noise = 3 * _gradient_error(steps(), plain) if device.type == "cuda" else 0
        exact = steps({"backend": "none", "cache_weights": False}) if options.fp8.abilities.is_fp8 else None
    except Exception as error:
        return [failure("probe-run", "The blocks do not run.", error)]
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    ran = f"{FEW_BLOCKS} blocks of width {sizes.width} took {_STEPS} steps on {where}. Attention: {plain.attention}."
    if options.fp8.fuses:
        ran += f" {plain.fused_layers} layers ran fused."
    findings = [Finding("probe-run", "info", ran)]
    if exact:
        findings += _fp8_findings(
            options, by_layer, _gradient_error(plain, exact), "bf16" if device.type == "cuda" else "fp32"
        )
    lacking = {"without a checkpoint": plain.lacking}
    for mode, reentrant in (("non-reentrant", False), ("reentrant", True)):
        try:
            checkpointed = steps(checkpoint=_checkpoint(options, reentrant))
        except Exception as error:
            findings.append(
                replace(failure("probe-checkpoint", f"The {mode} checkpoint fails.", error), fix=_REPORT_IT)
            )
        else:
            lacking[f"under the {mode} checkpoint"] = checkpointed.lacking
            findings.append(_same_result(mode, checkpointed, plain, noise))
    findings.append(_all_gradients(lacking, len(plain.gradients)))
    if options.compile_keywords is not None:
        findings += _compiled(steps, options, plain, noise)
    loaded = replace(collect(), imports={TE: Import(loaded=loaded_libraries())})
    return [*findings, *duplicate_libraries(loaded, RunSpec(options))]


def _probed(options: Options, fp8: Mapping[str, Any], changes: Mapping[str, Any]) -> Options:
    """The YAML's backend and recipe on every block from the first step, eager and with no checkpoint."""
    exclude = [glob for glob in options.fp8.exclude if not names_a_block(glob)]
    own = options.fp8.model_dump(include={"backend", "recipe", "cache_weights", "fuse"}) | {"exclude": exclude}
    settings = {"fp8": own | dict(fp8), "checkpoint": {"targets": "none"}, "compile": False, "blocks": options.blocks}
    return Options.model_validate(settings | dict(changes))


def _checkpoint(options: Options, reentrant: bool) -> dict[str, Any]:
    keep = min(options.checkpoint.kept, default="nothing")
    return {"targets": "all", "reentrant": reentrant, "keep": keep, "offload": options.checkpoint.offload}


def _train(
    model: Any, options: Options, precision_config: dict[str, Any] | None, tokens: Tensor, by_layer: bool
) -> Steps:
    applied = transform(model, options, precision_config if options.fp8.recipe == "delayed" else None)
    result = Steps(attention=model.describe()["attention"])

    def count(*_: object) -> None:
        result.layer_calls += 1

    if options.compile_keywords is None:
        # A hook would unfuse a fused layer or its norm. Attention's output projection is never fused.
        in_blocks = {layer for block in applied.blocks.values() for layer in block.modules()}
        for layer in in_blocks - applied.fusions.layers():
            if any(weight.dim() == 2 for weight in layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(count)
    else:
        applied.guard.arm()  # As in a run's first steps, where it may move the compiler inside the checkpoint.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step, batch in enumerate(tokens):
        torch.manual_seed(step)
        optimizer.zero_grad()
        # Two microbatches, so that weights cached in the first are used in the second.
        for index, microbatch in enumerate(batch):
            if (step, index) == (_STEPS - 1, _MICROBATCHES - 1) and by_layer:
                for layer in applied.layers.values():
                    layer.register_forward_hook(partial(_compare_with_plain_matmul, result))
            applied.forward_backward(partial(_loss, model, microbatch), new_step=index == 0)
        optimizer.step()
    result.gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    result.fused_layers = len(applied.fusions.layers())
    return result


def _loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model({"input_ids": tokens, "labels": tokens})["loss"]


def _compare_with_plain_matmul(result: Steps, layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    x, incoming = inputs[0].detach().flatten(0, -2), []
    with torch.no_grad():
        bias = layer.bias if layer.bias is not None and layer.bias.numel() else 0
        result.output_errors.append(_error(output.flatten(0, -2).float() - bias, x @ layer.weight.T))
    output.register_hook(lambda gradient: incoming.append(gradient.flatten(0, -2)))
    layer.weight.register_hook(lambda own: result.weight_errors.append(_error(own, incoming[-1].T.float() @ x.float())))


def _fp8_findings(options: Options, by_layer: Steps, gradient_error: float, precision: str) -> Iterator[Finding]:
    active, layers = sum(error >= _LEAST_FP8_ERROR for error in by_layer.output_errors), len(by_layer.output_errors)
    message = f"FP8 is active in {active} of {layers} layers ({options.fp8.backend}, {options.fp8.recipe})."
    yield _verdict("probe-fp8", 0 < active == layers, message)
    measures = {
        "a layer's output": (max(by_layer.output_errors, default=0), _MOST_OUTPUT_ERROR),
        "a layer's weight gradient": (max(by_layer.weight_errors, default=0), _MOST_WEIGHT_ERROR),
        "the whole gradient": (gradient_error, _MOST_GRADIENT_ERROR),
    }
    listed = "; ".join(f"{name} {error:.1%} (limit {limit:.0%})" for name, (error, limit) in measures.items())
    passed = all(error <= limit for error, limit in measures.values())
    yield _verdict("probe-accuracy", passed, f"The largest errors against {precision}: {listed}.")


def _same_result(mode: str, checkpointed: Steps, plain: Steps, noise: float) -> Finding:
    if checkpointed.layer_calls <= plain.layer_calls:
        return _verdict("probe-checkpoint", False, f"The {mode} checkpoint recomputed nothing.")
    error = _gradient_error(checkpointed, plain)
    outcome = f"differ by {error:.2%} from" if error else "equal, bit for bit,"
    message = f"The {mode} checkpoint's gradients {outcome} those of no checkpoint."
    if 0 < error <= noise:
        message += " Two runs with no checkpoint differ about as much on this GPU."
    return _verdict("probe-checkpoint", error <= noise, message)


def _all_gradients(lacking: Mapping[str, list[str]], count: int) -> Finding:
    for run, names in lacking.items():
        if names:
            message = f"{len(names)} of {count} parameters get no finite gradient {run}, such as {names[0]}."
            return _verdict("probe-gradients", False, message)
    return _verdict("probe-gradients", True, f"All {count} parameters get a finite gradient.")


def _compiled(steps: Callable[..., Steps], options: Options, plain: Steps, noise: float) -> Iterator[Finding]:
    compiled = partial(steps, compile=options.compile_keywords or True)
    try:
        unchecked = compiled()
        checkpointed = compiled(checkpoint=_checkpoint(options, options.checkpoint.reentrant))
    except Exception as raised:
        found = failure("probe-run", "The compiled blocks do not run.", raised)
        yield replace(found, fix=f"Mend any other finding, or set `{FP8_KEY}.compile=false`.")
        return
    error, limit = _gradient_error(checkpointed, unchecked), max(noise, _MOST_COMPILED_ERROR)
    outcome = f"differ by {error:.1e} (limit {limit:.0e}) from" if error else "equal"
    message = f"Compiled, the checkpoint's gradients {outcome} those of no checkpoint."
    if error <= limit:
        yield Finding("probe-checkpoint", "info", message)
    else:
        fix = f"Set `{FP8_KEY}.checkpoint.reentrant=true`, with which a recompute runs the forward's own kernels."
        yield Finding("probe-checkpoint", "error", message, _REPORT_IT if options.checkpoint.reentrant else fix)
    # Other kernels round otherwise, and FP8 enlarges that to as much as its own error.
    error = _gradient_error(unchecked, plain)
    message = f"Compiled, the blocks' gradient differs from the eager one by {error:.1%}."
    yield _verdict("probe-run", error <= _MOST_GRADIENT_ERROR, message)


def _verdict(finding_id: str, passed: bool, message: str) -> Finding:
    return Finding(finding_id, "info", message) if passed else Finding(finding_id, "error", message, _REPORT_IT)


def _gradient_error(actual: Steps, expected: Steps) -> float:
    pairs = [(actual.gradients[name], it) for name, it in expected.gradients.items() if it is not None]
    differences = [(it if own is None else own - it).norm(dtype=torch.float64) for own, it in pairs]
    return float(
        torch.stack(differences).norm() / torch.stack([it.norm(dtype=torch.float64) for _, it in pairs]).norm()
    )


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
