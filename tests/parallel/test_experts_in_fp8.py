"""Grouped experts on two ranks, through the train script."""

import pytest

from composer_ext import FP8Monitor
from tests.mixtures import config_of
from tests.parallel.jobs import gap, on_ranks, settings, train


def watched(yaml):
    return train(yaml, [FP8Monitor(interval="1ba")])


@pytest.mark.slow
def test_sharded_they_equal_ddp_and_checkpoint_exactly_across_a_toggle(tmp_path):
    config_of("qwen3_moe", experts=5, vocab_size=257).save_pretrained(tmp_path)
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(tmp_path), "pretrained": False}

    def job(fsdp, stop="1ba", **checkpoint):
        fp8_ckpt = {"fp8": {"backend": "emulated", "stop": stop}, "checkpoint": checkpoint}
        return settings(model=model, fp8_ckpt=fp8_ckpt, fsdp_config=fsdp, max_duration="2ba")

    jobs = {"none": job({}, targets="none"), "watched": (watched, job({})), "reentrant": job({}, reentrant=True)}
    runs = on_ranks(2, jobs | {"DDP": job(None), "no toggle": job({}, stop=None)})
    assert gap(runs["none"], runs["watched"]) == gap(runs["none"], runs["reentrant"]) == 0
    assert gap(runs["none"], runs["DDP"]) < 1e-5 < gap(runs["none"], runs["no toggle"])
