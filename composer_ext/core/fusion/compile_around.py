"""Where `compile: auto` turns the compiler on around fused layers."""

from torch import nn

from composer_ext.core.blocks import find_blocks
from composer_ext.core.fusion.replica import takes_rotary_tables
from composer_ext.core.options import Options


def compiled_where_it_pays(options: Options, model: nn.Module) -> Options:
    """For a run on a GPU whose batches have one shape.

    Between TE's layers there is little to fuse, except transformers' rotary positions, which take five passes eagerly.
    """
    rules_it_out = options.checkpoint.kept or options.fsdp_units is not None
    if options.compile != "auto" or not options.fp8.fuses or rules_it_out:
        return options
    rotary = any(map(takes_rotary_tables, find_blocks(model, options.blocks).values()))
    return options.updated({"compile": True}) if rotary else options
