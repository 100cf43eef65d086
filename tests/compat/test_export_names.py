"""The formats and private names that export relies on, against the libraries' own readers."""

from collections import defaultdict
from datetime import timedelta
from zipfile import ZipFile

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoConfig, AutoModelForCausalLM, T5ForConditionalGeneration

from composer_ext.compat.checkpoint_files import saved_tensors, sharded_tensors
from composer_ext.compat.hf import IN_FP32
from composer_ext.compat.hf_export import always_in_fp32, never_quantized, set_stored_dtype
from composer_ext.compat.hf_peft import FILE_PREFIX
from composer_ext.compat.hf_peft_export import file_key
from tests.train.models.small_hf import config_of


def test_tensors_are_read_as_torch_reads_them(tmp_path):
    values = torch.arange(24).view(4, 6)
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)
    tensors = {str(dtype): values.to(dtype) for dtype in dtypes}
    tensors |= {"view": values.T[1:, 2:], "scalar": torch.tensor(2.5), "large": torch.randn(2**20 + 3)}
    others = {"time": timedelta(1), "numpy": np.ones(2), "counts": defaultdict(list, a=[1]), "set": {1}}
    torch.save({"state": tensors, **others}, tmp_path / "full.pt")
    dcp.save({"state": tensors, **others}, checkpoint_id=tmp_path / "sharded", no_dist=True)
    expected = {f"state.{key}": tensor for key, tensor in tensors.items()}
    with ZipFile(tmp_path / "full.pt") as archive:
        for readers in (saved_tensors(archive), sharded_tensors(tmp_path / "sharded")):
            torch.testing.assert_close({key: read() for key, read in readers.items()}, expected, rtol=0, atol=0)


def test_transformers_lists_of_what_stays_in_fp32():
    assert never_quantized(T5ForConditionalGeneration) == ["wo"]
    model = AutoModelForCausalLM.from_config(config_of("llama"))
    assert always_in_fp32(model) == [] and hasattr(model, "_keep_in_fp32_modules_strict")


def test_the_stored_dtype_reaches_a_multimodal_configs_parts():
    config, [key] = AutoConfig.for_model("gemma3"), IN_FP32
    set_stored_dtype(config, "bfloat16")
    assert config.to_dict()[key] == config.text_config.to_dict()[key] == "bfloat16"


def test_an_adapters_keys_are_those_that_peft_saves():
    settings = LoraConfig(target_modules=["embed_tokens", "q_proj"], modules_to_save=["lm_head"])
    model = get_peft_model(AutoModelForCausalLM.from_config(config_of("llama")), settings)
    trained = [name.removeprefix(FILE_PREFIX) for name, it in model.named_parameters() if it.requires_grad]
    assert set(map(file_key, trained)) == get_peft_model_state_dict(model, save_embedding_layers=False).keys()
