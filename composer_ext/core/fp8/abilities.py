"""What each FP8 backend can do, as plain data. Other code asks this table, and never tests a backend's name."""

from dataclasses import dataclass
from typing import Literal, get_args

Recipe = Literal["tensorwise", "delayed", "blockwise", "mxfp8", "rowwise"]

# How many values share a scale, in the recipes that scale block by block.
BLOCK_SIZES = {"blockwise": 128, "mxfp8": 32}


def alignment(recipe: str) -> int:
    """What a layer's two widths and its token count must be multiples of."""
    return BLOCK_SIZES.get(recipe, 16)


@dataclass(frozen=True)
class Abilities:
    implementation: str
    """The backend's class, as `module:name`. It is imported on first use."""
    recipes: tuple[Recipe, ...]
    is_fp8: bool = True
    package: str | None = None
    """The distribution that it imports."""
    needs_fp8_gpu: bool = False
    traceable: bool = True
    """Its matmuls and its checkpoint are torch's, so the compiler and `checkpoint.keep` see them."""
    needs_compiler: bool = False
    """Its casts are slower than bf16 unless torch.compile fuses them."""
    follows_amp_fp8: bool = False
    """Composer's `state.precision` turns it on and off."""
    caches_weights: bool = False
    gathers_in_fp8: bool = False
    fuses: bool = False
    """It can run a norm, projections and an activation as one layer."""
    planner_stand_in: str | None = None
    """A class that the planner traces in its place, because its kernels can't run on fake tensors."""

    @property
    def is_emulation(self) -> bool:
        """It has FP8's arithmetic, but not its speed or memory."""
        return self.is_fp8 and not self.needs_fp8_gpu


BACKENDS: dict[str, Abilities] = {
    "te": Abilities(
        "composer_ext.core.fp8.te:TEBackend",
        ("tensorwise", "delayed", "blockwise", "mxfp8"),
        package="transformer-engine",
        needs_fp8_gpu=True,
        traceable=False,
        follows_amp_fp8=True,
        caches_weights=True,
        fuses=True,
        planner_stand_in="composer_ext.planner.te_model:ModelledTE",
    ),
    "torchao": Abilities(
        "composer_ext.core.fp8.torchao:TorchaoBackend",
        ("tensorwise", "rowwise", "mxfp8"),
        package="torchao",
        needs_fp8_gpu=True,
        needs_compiler=True,
        gathers_in_fp8=True,
    ),
    "emulated": Abilities(
        "composer_ext.core.fp8.torchao:TorchaoBackend",
        ("tensorwise", "rowwise", "mxfp8"),
        package="torchao",
        gathers_in_fp8=True,
    ),
    "none": Abilities("composer_ext.core.fp8.backend:Backend", get_args(Recipe), is_fp8=False),
}


def backends_that(ability: str) -> str:
    """Their names, for a message."""
    return " or ".join(name for name, abilities in BACKENDS.items() if getattr(abilities, ability))
