"""The options of `fp8_ckpt`. Nothing here imports torch."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, TypeAdapter, WithJsonSchema

from composer_ext.core.fp8.abilities import BACKENDS, Abilities, Recipe, backends_that
from composer_ext.core.selectors import Selector, parse_selector
from composer_ext.core.sizes import parse_size
from composer_ext.core.validation import Problem, Section, any_case, checked_by, one_of
from composer_ext.errors import did_you_mean

Keep = Literal["nothing", "attention", "matmuls"]

_COMPILE_KEYWORDS = ("backend", "dynamic", "fullgraph", "mode", "options")
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _selector(value: Any) -> Selector:
    terms: list[str | int] = [int(term) if term.isdigit() else term for term in parse_selector(value)]
    return terms if len(terms) > 1 else terms[0] if terms else "none"


def _targets(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(part): _selector(selector) for part, selector in value.items()}
    return _selector(value)


def _keep(value: Any) -> Any:
    for kind in value if isinstance(value, Mapping) else [value]:
        if kind not in get_args(Keep):
            raise ValueError(f"`{kind}` is not valid here. {did_you_mean(kind, get_args(Keep))}")
    return _targets(value) if isinstance(value, Mapping) else value


def _offload(value: Any) -> bool | Selector:
    """A bare 0 or 1 has always meant false or true, so a selector of one index stays a list."""
    with suppress(ValueError):
        return TypeAdapter(bool).validate_python(value)
    selector = _selector(value)
    if selector in ("all", "none"):
        return selector == "all"
    return [selector] if isinstance(selector, int) else selector


def _time(value: Any) -> str:
    text = str(value).replace(" ", "")
    if not re.fullmatch(r"[0-9]+(e[0-9]{1,2})?(ba|ep|sp|tok)|(0?\.[0-9]+|[01](\.0*)?)dur", text):
        raise ValueError(f"`{value}` is not a time. Give a number and a unit: 100ba, 2ep, 512sp, 1e9tok or 0.9dur.")
    return text


def _compile(value: Any) -> Any:
    if isinstance(value, Mapping):
        for keyword in value.keys() - _COMPILE_KEYWORDS:
            raise ValueError(f"torch.compile has no `{keyword}`. {did_you_mean(keyword, _COMPILE_KEYWORDS)}")
        if (mode := value.get("mode") or "default") not in _COMPILE_MODES:
            raise ValueError(f"torch.compile has no mode `{mode}`. {did_you_mean(mode, _COMPILE_MODES)}")
    elif not isinstance(value, bool) and value != "auto":
        raise ValueError(f"Expected auto, true, false or torch.compile's keywords, got {value!r}.")
    return value


def _backend(value: Any) -> str:
    return one_of(value, BACKENDS)


def _fuse(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    return {"auto": "auto", "true": True, "false": False}[one_of(value, ("auto", "true", "false"))]


def _budget(value: Any) -> str:
    if value != "auto":
        parse_size(value)
    return str(value)


BlockSelector = Annotated[Selector, checked_by(_selector)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
TimeString = Annotated[str, BeforeValidator(_time)]
Backend = Annotated[str, BeforeValidator(_backend), WithJsonSchema({"enum": [*BACKENDS], "type": "string"})]


class FP8Options(Section):
    backend: Backend = "te"
    """Transformer Engine, torchao, torchao's FP8 arithmetic emulated on any device, or no FP8."""
    fallback: Backend | None = None
    """A backend to use, with a warning, where this machine can't run `backend`."""
    recipe: Annotated[Recipe, any_case(*get_args(Recipe))] = "tensorwise"
    """How values are scaled. `rowwise` is for torchao and emulated; `delayed` and `blockwise` for te."""
    exclude: Names = Field(default_factory=list)
    """Globs on the names of modules to leave out of FP8."""
    include: Names = Field(default_factory=list)
    """Globs on the names of routers, gates, adapters and narrow layers to run in FP8 all the same. `exclude` wins."""
    bf16_blocks: BlockSelector = "none"
    """Blocks to leave out of FP8."""
    start: TimeString = "0ba"
    """When FP8 turns on."""
    stop: TimeString | None = None
    """When FP8 turns off again."""
    cache_weights: bool = False
    """Quantize each weight once a step instead of once a microbatch, and hold the copy (te only)."""
    fuse: Annotated[Literal["auto"] | bool, BeforeValidator(_fuse)] = "auto"
    """Run norms, projections and feed-forwards as TE's fused layers. With true, a run where none is fused stops."""
    all_gather: bool = False
    """Let FSDP gather weights in FP8 (torchao and emulated, tensorwise only)."""

    @property
    def abilities(self) -> Abilities:
        return BACKENDS[self.backend]

    @property
    def fuses(self) -> bool:
        return self.fuse is not False and self.abilities.fuses

    def conflicts(self) -> Iterator[Problem]:
        for key, backend in (("backend", self.backend), ("fallback", self.fallback)):
            if backend is None or not (abilities := BACKENDS[backend]).is_fp8:
                continue
            if self.recipe not in abilities.recipes:
                recipes = ", ".join(abilities.recipes)
                yield "recipe", f"`{key}: {backend}` has no {self.recipe} recipe. It has {recipes}."
            if self.cache_weights and not abilities.caches_weights:
                yield (
                    "cache_weights",
                    f"Only {backends_that('caches_weights')} can cache FP8 weights, not `{key}: {backend}`.",
                )
            if self.all_gather and not (abilities.gathers_in_fp8 and self.recipe == "tensorwise"):
                yield (
                    "all_gather",
                    f"FP8 all-gather needs {backends_that('gathers_in_fp8')}, with the tensorwise recipe.",
                )
        if self.all_gather and (self.start != "0ba" or self.stop):
            yield "all_gather", "Weights gathered in FP8 can't leave FP8 mid-run. Remove `start` and `stop`."
        if self.stop:
            (start, start_unit), (stop, stop_unit) = _split_time(self.start), _split_time(self.stop)
            if stop == 0 or (start_unit == stop_unit and stop <= start):
                yield "stop", f"FP8 would never run: {self.stop} is not after `start: {self.start}`."


class CheckpointOptions(Section):
    targets: Annotated[Selector | dict[str, Selector], checked_by(_targets)] = "all"
    """A selector of blocks, or one for each part: `{block: first-8, ffn: range-8-24}`."""
    reentrant: bool = False
    """Use the reentrant checkpoint."""
    keep: Annotated[Keep | dict[Keep, Selector], checked_by(_keep)] = "nothing"
    """Outputs kept instead of recomputed, or a selector for each kind: `{attention: last-8}`."""
    offload: Annotated[bool | Selector, checked_by(_offload)] = False
    """What checkpoints keep waits in host memory: true, or a selector of the blocks for which it does."""
    activation_memory_budget: Annotated[float, Field(ge=0, le=1)] | None = None
    """torch.compile's share of activations to keep, in compiled blocks that `targets` leaves alone."""

    @property
    def kept(self) -> set[str]:
        return {kind for kind in (self.keep if isinstance(self.keep, dict) else [self.keep]) if kind != "nothing"}

    def conflicts(self) -> Iterator[Problem]:
        if self.targets == "none" and self.kept:
            yield "keep", "Nothing is checkpointed (`targets: none`), so everything is kept already."
        if self.targets == "none" and self.offload:
            yield "offload", "Only what a checkpoint keeps is offloaded, and `targets` is none."


class CheckOptions(Section):
    waive: Names = Field(default_factory=list)
    """Ids of findings that should not stop the run."""


def _check(value: Any) -> Any:
    return value if isinstance(value, bool) else CheckOptions.model_validate(value)


class Options(Section):
    fp8: FP8Options = FP8Options()
    checkpoint: CheckpointOptions = CheckpointOptions()
    compile: Annotated[Literal["auto"] | bool | dict[str, Any], BeforeValidator(_compile)] = "auto"
    """Compile each block: auto (with torchao, and with TE where it pays), true, false, or torch.compile's keywords."""
    blocks: str | None = None
    """Class name of the repeated block; found when null."""
    fsdp_units: Names | None = None
    """Globs on the names of modules that are FSDP units; one unit a block when null."""
    fsdp_reshard: BlockSelector | None = None
    """Blocks whose gathered weights FSDP frees after forward; as `sharding_strategy` says when null."""
    budget: Annotated[str, checked_by(_budget)] | None = None
    """Memory for each device, such as 70GiB, or auto. The planner chooses what is not set above."""
    check: Annotated[bool | CheckOptions, BeforeValidator(_check)] = True
    """false skips the environment check; `{waive: [id]}` lets some findings pass."""

    @property
    def compile_keywords(self) -> dict[str, Any] | None:
        """Keywords for torch.compile, or None when blocks run eagerly."""
        if isinstance(self.compile, dict):
            return self.compile
        return {} if self.compile is True or (self.compile == "auto" and self.fp8.abilities.needs_compiler) else None

    def given(self) -> dict[str, Any]:
        """The settings that were given, as plain data, without the defaults."""
        return self.model_dump(exclude_unset=True)

    def updated(self, settings: Mapping[str, Any]) -> "Options":
        """These options with `settings` laid over them."""
        return Options.model_validate(_merged(self.given(), settings))

    def with_defaults(self, settings: Mapping[str, Any]) -> "Options":
        """These options, with `settings` standing in for what was not given."""
        return Options.model_validate(self.over(settings))

    def over(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """What was given, laid over `settings`, as plain data."""
        return _merged(settings, self.given())

    def conflicts(self) -> Iterator[Problem]:
        checkpoint, opaque = self.checkpoint, not self.fp8.abilities.traceable
        compiled = self.compile_keywords is not None
        if opaque and "matmuls" in checkpoint.kept:
            yield "checkpoint.keep", "TE's matmuls bypass torch and can't be kept. Use `attention`, or torchao."
        elif checkpoint.kept and compiled and (opaque or checkpoint.reentrant):
            yield (
                "checkpoint.keep",
                "Compiled blocks can keep outputs only under torch's non-reentrant checkpoint. "
                "Set `compile: false`, or `keep: nothing`.",
            )
        if checkpoint.activation_memory_budget is not None and (opaque or not compiled):
            yield "checkpoint.activation_memory_budget", "This needs compiled blocks, and a backend other than te."


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    sections = {name: {**base[name], **over[name]} for name in {"fp8", "checkpoint"} & base.keys() & over.keys()}
    return {**base, **over, **sections}


def _split_time(text: str) -> tuple[float, str]:
    number, unit = re.split(r"(?=ba|ep|sp|tok|dur)", text)
    return float(number), unit
