"""What the rules know of a run: plain data, from a YAML or from a Trainer."""

from dataclasses import dataclass, replace
from typing import Any

from composer_ext.core.fp8.abilities import BACKENDS, Abilities
from composer_ext.core.options import Options
from composer_ext.core.validation import validate

FP8_KEY = "algorithms.fp8_ckpt"


@dataclass(frozen=True)
class Layer:
    """The linear layers of one name, across the blocks."""

    name: str
    in_features: int
    out_features: int
    count: int = 1

    def fits(self, multiple: int) -> bool:
        return self.in_features % multiple == 0 and self.out_features % multiple == 0


@dataclass(frozen=True)
class StockFP8:
    """Composer's own `amp_fp8`, which has none of fp8_ckpt's safeguards."""

    torch_checkpoint: bool = False
    sharded_save: bool = False


@dataclass(frozen=True)
class RunSpec:
    options: Options
    stock: StockFP8 | None = None
    layers: tuple[Layer, ...] | None = None
    """The layers meant for FP8, or None when the model's shapes are not known."""
    flash: bool = False
    """The model asks for flash-attn."""
    picks_attention: bool = False
    """The model takes the fastest attention installed, which may be flash-attn."""
    head_size: int | None = None
    global_batch: int | None = None
    microbatch: int | None = None
    context_degree: int = 1
    """How many ranks split each sequence, and so share their samples."""
    libraries: tuple[str, ...] = ()
    """The distributions that the model is built with."""

    @property
    def backend(self) -> str:
        return self.options.fp8.backend

    @property
    def recipe(self) -> str:
        return self.options.fp8.recipe

    @property
    def abilities(self) -> Abilities:
        return self.options.fp8.abilities

    @property
    def needs_fp8_gpu(self) -> bool:
        return self.abilities.needs_fp8_gpu

    def needs(self, package: str) -> bool:
        """Whether the backend imports this distribution."""
        return self.abilities.package == package

    @property
    def recomputes(self) -> bool:
        return self.options.checkpoint.targets != "none"

    @property
    def uses_inductor(self) -> bool:
        keywords = self.options.compile_keywords
        return keywords is not None and keywords.get("backend", "inductor") == "inductor"

    @property
    def cpu_backend(self) -> str:
        """The closest backend that needs no GPU."""
        return (
            "emulated" if self.recipe in BACKENDS["emulated"].recipes and not self.options.fp8.cache_weights else "none"
        )

    def on_backend(self, backend: str) -> "RunSpec":
        given = self.options.given()
        given["fp8"] = {**given.get("fp8", {}), "backend": backend, "fallback": None}
        return replace(self, options=validate(Options, given, FP8_KEY))

    def set_fp8(self, key: str, value: str) -> str:
        """A fix, as an override."""
        return "use `precision: amp_bf16`" if self.stock else f"set `{FP8_KEY}.fp8.{key}={value}`"


def without_fp8(compile_config: dict[str, Any] | None = None) -> Options:
    """The options that describe a run with no `fp8_ckpt`."""
    compiles = compile_config is not None and {"backend": compile_config.get("backend", "inductor")}
    return Options.model_validate({"fp8": {"backend": "none"}, "checkpoint": {"targets": "none"}, "compile": compiles})
