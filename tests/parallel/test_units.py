import pytest
from torch import nn

from composer_ext.core.blocks import find_blocks
from composer_ext.core.options import Options
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.parallel.units import choose_units, named_units
from tests.expect import raises
from tests.optim.models import with_experts


def block():
    result = nn.Identity()
    result.attn, result.drop = nn.Linear(2, 2), nn.Dropout()
    result.experts = nn.ModuleList([nn.Linear(2, 2)])
    return result


def choose(strategy="FULL_SHARD", tie=False, **options):
    model = nn.Module()
    model.embed, model.blocks = nn.Embedding(2, 2), nn.ModuleList(block() for _ in range(11))
    if tie:
        model.blocks[1].attn.weight = model.blocks[0].attn.weight
    blocks = {f"blocks.{index}": module for index, module in enumerate(model.blocks)}
    units, kept = choose_units(model, blocks, Options(**options), FSDPSettings(sharding_strategy=strategy))
    return list(units), kept


def test_one_unit_a_block_by_default():
    blocks = [f"blocks.{index}" for index in range(11)]
    assert choose() == (blocks, set())
    assert choose("SHARD_GRAD_OP") == (blocks, set(blocks))


def test_fsdp_reshard_covers_the_units_inside_a_block_and_overrides_the_strategy():
    names = ["blocks.1", "blocks.1.attn", "blocks.10.attn"]
    units, kept = choose("SHARD_GRAD_OP", fsdp_units=names, fsdp_reshard=1)
    assert units == names
    assert kept == {"blocks.10.attn"}


@pytest.mark.parametrize(
    ("keywords", "id", "naming"),
    [
        ({"fsdp_units": "embed"}, "fsdp-unit", "`embed`"),
        ({"fsdp_units": "experts"}, "fsdp-unit", "experts`"),
        ({"fsdp_units": "drop"}, "glob-unmatched", "drop"),
        ({"fsdp_units": "attn", "compile": True}, "fsdp-unit", "`compile: false`"),
        ({"tie": True}, "fsdp-unit", "weight`"),
        ({"tie": True, "fsdp_units": "blocks.1"}, "fsdp-unit", "`blocks.1`"),
    ],
)
def test_refused_units(keywords, id, naming):
    with raises(id, naming):
        choose(**keywords)


def test_a_tie_may_stay_in_the_root():
    assert choose(tie=True, fsdp_units="blocks.2")[0] == ["blocks.2"]


def test_an_expert_of_a_list_is_no_unit():
    model = with_experts("listed")
    blocks = find_blocks(model, "Block")
    assert len(named_units(model, blocks, Options(fsdp_units=["ffn"], compile=False))) == 2
    with raises("fsdp-unit", "blocks.0.ffn"):
        named_units(model, blocks, Options(fsdp_units=["experts.?"], compile=False))
