"""What we rely on in torchao's float8 training. Its MXFP8 is tested in algorithm/test_mxfp8.py."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from composer_ext.compat.torchao_float8 import Float8Linear, cast_before_gather, float8_config, unwrapped, widened
from composer_ext.core.fp8.convert import load_backend
from tests.tiny import algorithm


def test_a_wrapped_weight_is_gathered_in_fp8_and_comes_back():
    layer = Float8Linear.from_float(nn.Linear(16, 16), float8_config("tensorwise", emulate=True, compiled=False))
    wrapped = cast_before_gather(layer)
    assert type(unwrapped(wrapped)) is torch.Tensor and unwrapped(wrapped).data_ptr() == layer.weight.data_ptr()
    shards, scales = wrapped.fsdp_pre_all_gather(mesh=None)
    gathered, _ = wrapped.fsdp_post_all_gather(shards, scales, torch.float32)
    assert shards[0].dtype == torch.float8_e4m3fn
    torch.testing.assert_close(widened(gathered), layer.weight, rtol=2**-4, atol=1e-5)


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
def test_torchao_gets_to_work_round_tritons_fp8_bug(recipe, monkeypatch):
    workaround = pytest.importorskip("torchao.float8._inductor_patch", reason="this torchao has no such workaround")
    monkeypatch.setattr(workaround, "_patch_inductor_min_max_codegen", applied := Mock())
    load_backend(algorithm("emulated", recipe).options)
    assert applied.called
