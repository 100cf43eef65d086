import dataclasses

import pytest
from composer.utils.parallelism import FSDPConfig

from composer_ext.core.validation import validate
from composer_ext.parallel.fsdp_options import FSDPSettings
from tests.expect import raises, refuses


def settings(**keys):
    return validate(FSDPSettings, keys, "fsdp_config")


def test_every_key_of_composer_that_yaml_can_hold_is_known():
    objects = {"ignored_modules", "load_planner", "save_planner", "process_group", "_device_mesh"}
    assert {field.name for field in dataclasses.fields(FSDPConfig)} - objects <= FSDPSettings.model_fields.keys()


@pytest.mark.parametrize(
    ("keys", "degrees"),
    [
        ({}, (1, 16)),
        ({"sharding_strategy": "hybrid_shard"}, (2, 8)),
        ({"sharding_strategy": "NO_SHARD"}, (16, 1)),
        ({"data_parallel_shard_degree": 4}, (4, 4)),
        ({"sharding_strategy": "HYBRID_SHARD", "data_parallel_replicate_degree": 8}, (8, 2)),
    ],
)
def test_degrees_on_two_nodes_of_eight(keys, degrees):
    assert settings(**keys).degrees(16, 8) == degrees


@pytest.mark.parametrize(
    "keys",
    [
        {"data_parallel_shard_degree": 3},
        {"data_parallel_replicate_degree": 32},
        {"data_parallel_shard_degree": 4, "data_parallel_replicate_degree": 2},
    ],
)
def test_degrees_that_do_not_fit_are_refused(keys):
    with raises("fsdp-degrees", naming="16"):
        settings(**keys).degrees(16, 8)


@pytest.mark.parametrize(
    ("keys", "precision", "microbatches", "dtypes"),
    [
        ({}, "amp_bf16", 1, ("bf16", "fp32")),
        ({"mixed_precision": "pure"}, "amp_fp8", 1, ("bf16", "bf16")),
        ({"mixed_precision": "PURE"}, "amp_bf16", 4, ("bf16", "fp32")),
        ({"mixed_precision": "PURE", "reduce_every_microbatch": True}, "amp_fp16", 4, ("fp16", "fp16")),
        ({"mixed_precision": "PURE"}, "fp32", 1, ("fp32", "fp32")),
        ({"mixed_precision": "FULL"}, "amp_bf16", 1, ("fp32", "fp32")),
        ({"mixed_precision": {"param_dtype": "torch.bfloat16"}}, "amp_bf16", 1, ("bf16", "bf16")),
    ],
)
def test_dtypes(keys, precision, microbatches, dtypes):
    assert settings(**keys).dtypes(precision, microbatches) == dtypes


def test_keys_that_do_nothing_are_named():
    assert not list(settings(limit_all_gathers=True, backward_prefetch="backward_pre").ignored())
    first, second = settings(forward_prefetch=True, mixed_precision={"buffer_dtype": "bf16"}).ignored()
    assert "fsdp_config.forward_prefetch" in first
    assert "buffer_dtype" in second


@pytest.mark.parametrize(
    ("keys", "naming"),
    [
        ({"cpu_offload": True}, "`false`"),
        ({"sharding_stategy": "FULL_SHARD"}, "`sharding_strategy`"),
        ({"mixed_precision": "PUR"}, "`PURE`"),
        ({"state_dict_type": "local"}, "local"),
        ({"sharded_ckpt_prefix_dir": ""}, "save_folder"),
        ({"data_parallel_shard_degree": 0}, "-1"),
        ({"sharding_strategy": "NO_SHARD", "data_parallel_shard_degree": 2}, "NO_SHARD"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, naming):
    with refuses(f"fsdp_config.{list(keys)[-1]}", naming=naming):
        settings(**keys)
