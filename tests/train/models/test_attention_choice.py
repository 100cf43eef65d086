import sys
from dataclasses import replace
from itertools import product

import pytest
from torch.backends import cuda

from composer_ext.train.config.load import load_config
from composer_ext.train.models.attention_choice import Choice, Machine, Needs, attention_variants, choose, torch_accepts
from composer_ext.train.models.build import build_model
from tests.expect import raises, warns
from tests.train.models.kernels import H100, on_machine
from tests.train.models.small import mpt

PLAIN = Needs(32, 8, 128)
A100 = replace(H100, generation=8)
BOTH_LATER = replace(H100, later_flash=("FA3", "FA4"))


@pytest.mark.parametrize(
    ("asked", "needs", "machine", "kernel"),
    [
        ("auto", {}, H100, "cudnn"),
        ("auto", {}, replace(H100, generation=10, flash=None), "cudnn"),
        ("auto", {}, BOTH_LATER, "FA3"),
        ("auto", {}, replace(BOTH_LATER, generation=10), "FA4"),
        ("auto", {"head_width": 256}, replace(BOTH_LATER, generation=10), "cudnn"),
        ("auto", {}, replace(BOTH_LATER, generation=12), "FA2"),
        ("auto", {}, A100, "FA2"),
        ("auto", {}, replace(A100, flash=None), "grouped_sdpa"),
        ("auto", {}, replace(A100, flash="2.6.3"), "grouped_sdpa"),
        ("auto", {}, Machine(7, "2.8.3"), "sdpa"),
        ("auto", {}, Machine(), "sdpa"),
        ("auto", {"head_width": 256}, replace(H100, torch_accepts=("flash",)), "FA2"),
        ("auto", {"head_width": 320}, replace(H100, torch_accepts=()), "sdpa"),
        ("auto", {"dropout": True}, BOTH_LATER, "FA2"),
        ("auto", {"dropout": True}, replace(H100, flash=None), "grouped_sdpa"),
        ("auto", {"dropout": True, "softcap": True}, H100, "sdpa"),
        ("auto", {"documents": True}, BOTH_LATER, "FA3"),
        ("auto", {"documents": True}, H100, "FA2"),
        ("auto", {"window": True}, replace(H100, flash=None), "varlen"),
        ("auto", {"documents": True, "head_width": 100}, replace(H100, flash=None), "sdpa"),
        ("auto", {"documents": True}, Machine(7), "sdpa"),
        ("flash", {}, BOTH_LATER, "FA2"),
        ("flash", {}, replace(H100, flash=None), "cudnn"),
        ("cudnn", {}, BOTH_LATER, "cudnn"),
        ("torch", {}, BOTH_LATER, "grouped_sdpa"),
    ],
)
def test_the_choice(asked, needs, machine, kernel):
    assert choose(asked, replace(PLAIN, **needs), machine).kernel == kernel


@pytest.mark.parametrize("extra", ["alibi", "window", "documents", "softcap"])
def test_no_setting_gives_a_kernel_that_would_drop_part_of_the_mask(extra):
    for asked, generation, flash in product(("auto", "cudnn", "flash", "torch"), (8, 9, 10), (None, "2.8.3")):
        choice = choose(asked, replace(PLAIN, **{extra: True}), replace(BOTH_LATER, generation=generation, flash=flash))
        able = ["FA4", "FA3", "FA2", "varlen"] if extra in ("window", "documents") else ["FA2"]
        if asked == "torch" or not (flash or "varlen" in able):
            able = ["sdpa"]
        assert choice.kernel in able


def test_the_table_names_the_kernel_and_what_kept_a_faster_one_out():
    alibi = replace(PLAIN, alibi=True)
    assert choose("auto", PLAIN, H100).describe(PLAIN, on_gpu=True).startswith("cuDNN")
    assert choose("auto", alibi, H100).describe(alibi, on_gpu=True).startswith("flash-attn 2")
    assert "ALiBi" in choose("auto", alibi, H100).describe(alibi, on_gpu=True)
    assert "2.6.3" in choose("flash", PLAIN, replace(H100, flash="2.6.3")).describe(PLAIN, on_gpu=True)
    assert Choice("cudnn").describe(PLAIN, on_gpu=False).startswith("torch SDPA")


def test_torch_can_be_asked_which_heads_it_takes(monkeypatch):
    # The two checks need a driver.
    monkeypatch.setattr(cuda, "can_use_cudnn_attention", lambda call: call.enable_gqa and call.key.shape[1] == 8)
    monkeypatch.setattr(cuda, "can_use_flash_attention", lambda call: call.is_causal and call.dropout > 0)
    assert torch_accepts(PLAIN, "cpu") == ("cudnn",)
    assert torch_accepts(Needs(8, 8, 64, dropout=True), "cpu") == ("flash",)


def test_cudnn_asked_for_in_vain_is_a_warning(monkeypatch):
    on_machine(monkeypatch)
    with warns("attention-fallback", naming="ALiBi"):
        mpt(attn_config={"attn_impl": "cudnn", "alibi": True})


def test_a_broken_install_is_an_error_where_it_would_run_and_only_there(monkeypatch):
    on_machine(monkeypatch)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with raises("flash-import", naming="attn_impl=torch"):
        mpt(attn_config={"attn_impl": "flash"})
    assert mpt(attn_config={"attn_impl": "auto"}).model.transformer.choice.kernel == "cudnn"


@pytest.mark.parametrize(
    ("machine", "kernels"),
    [
        (Machine(), {"torch SDPA": "sdpa"}),
        (A100, {"torch SDPA": "grouped_sdpa", "flash-attn 2": "FA2"}),
        (replace(H100, flash=None), {"torch SDPA": "grouped_sdpa", "cuDNN": "cudnn"}),
        (
            BOTH_LATER,
            {"torch SDPA": "grouped_sdpa", "flash-attn 2": "FA2", "cuDNN": "cudnn", "FlashAttention 3": "FA3"},
        ),
    ],
)
def test_each_variants_overrides_select_its_kernel(machine, kernels, monkeypatch):
    on_machine(monkeypatch, machine)
    selected = {
        name: build_model(load_config("quickstart", list(overrides)).model, meta=True).model.transformer.choice.kernel
        for name, overrides in attention_variants(load_config("quickstart").model).items()
    }
    assert selected == kernels
    assert "cuDNN" not in attention_variants(load_config("quickstart").model, documents=True)
