"""A real model from the Hugging Face Hub. This needs the network, or the Hub's cache."""

import pydoc_data.topics

import pytest
import torch
from composer import Trainer
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from composer_ext import FP8Checkpointing
from composer_ext.optim.build import build_optimizer
from composer_ext.optim.options import OptimizerConfig
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.build import build_model

NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.slow
def test_smollm2_fine_tunes_in_fp8_with_checkpointing():
    ids = AutoTokenizer.from_pretrained(NAME)(pydoc_data.topics.topics["lambda"], return_tensors="pt").input_ids[:, :40]
    batch = {"input_ids": ids, "labels": ids}
    model = build_model(HFConfig(pretrained_model_name_or_path=NAME), meta=False)
    keys = list(model.state_dict())
    with torch.no_grad():
        before = model(batch)["loss"]
        # Over so large a vocabulary, torch's own loss in fp32 is 2e-5 too low on some CPUs.
        logits = AutoModelForCausalLM.from_pretrained(NAME)(ids).logits[0, :-1].double()
        torch.testing.assert_close(before, torch.nn.functional.cross_entropy(logits, ids[0, 1:]).float())

    algorithm = FP8Checkpointing(fp8={"backend": "emulated"})
    Trainer(
        model=model,
        algorithms=[algorithm],
        optimizers=build_optimizer(OptimizerConfig(name="decoupled_adamw", lr=1e-4), model),
        train_dataloader=DataLoader([{"input_ids": ids[0], "labels": ids[0]}] * 3),
        max_duration="3ba",
        device="cpu",
        progress_bar=False,
    ).fit()
    assert (len(algorithm.applied.blocks), len(algorithm.applied.layers)) == (30, 30 * 7)
    assert list(model.state_dict()) == keys
    with torch.no_grad():
        assert model.eval()(batch)["loss"] < 0.6 * before
