"""What was asked for took effect, and the table says so; or the run stops with the cause."""

import copy
import pickle

import pytest
import torch
from composer import Callback
from composer.models import HuggingFaceModel
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import GPT2Config, GPT2LMHeadModel

from composer_ext import FP8Checkpointing
from composer_ext.core.blocks import find_blocks, parts
from composer_ext.core.inherit import inherit
from composer_ext.core.transform import transform
from tests.awkward import llama, net, train_hugging_face
from tests.expect import raises, refuses, warns
from tests.tiny import Block, Tiny, algorithm, assert_identical, tokens, train, trainer


def test_the_table_says_what_took_effect(capsys):
    model = Tiny()
    model.model.blocks[1].odd = nn.ModuleDict({"[bold]": nn.Linear(24, 32)})
    fp8 = {"exclude": ["attn.out"], "bf16_blocks": "last-1"}
    train(algorithm(fp8=fp8, targets={"block": "first-1", "ffn": [1, 2]}, reentrant=True), model, max_duration="1ba")
    printed = capsys.readouterr().err
    for text in (
        "emulated (torchao",
        "tensorwise",
        "6 (attn.qkv, ffn.0, ffn.2)",
        "3 (attn.out): matched by `exclude`",
        "3 (attn.qkv, ffn.0, ffn.2): in `bf16_blocks`",
        "1 (odd.[bold]): a width is not a multiple of 16",
        "1 (model.head): outside the blocks",
        "1 of 3 Block (first-1)",
        "2 of 3 Block (last-2), only ffn",
        "torch.utils.checkpoint, reentrant",
        "runs in fp32",
    ):
        assert text in printed
    assert [type(block.ffn[0]) is nn.Linear for block in model.model.blocks] == [False, False, True]


@pytest.mark.parametrize(
    ("settings", "id", "naming"),
    [
        ({"fp8": {"exclude": ["*.fnn"]}}, "glob-unmatched", "*.fnn"),
        ({"fp8": {"exclude": ["ffn", "attn"]}}, "no-fp8-layer", "exclude"),
        ({"fp8": {"bf16_blocks": "all"}}, "no-fp8-layer", "bf16_blocks"),
        ({"targets": 3}, "selector-empty", "3"),
        ({"targets": {"block": "first-2", "ffn": "last-2"}}, "targets-overlap", "`ffn`"),
        ({"targets": {"fnn": "all"}}, "part-unknown", "`ffn`"),
        ({"targets": 0, "keep": {"attention": 1}}, "keep-without-target", "attention"),
        ({"keep": {"attention": "all", "matmuls": 1}}, "keep-overlap", "matmuls"),
    ],
)
def test_a_setting_that_would_do_nothing_or_too_much_is_an_error(settings, id, naming):
    with raises(id, naming):
        trainer(algorithm(**settings))


@pytest.mark.parametrize(
    ("settings", "id"),
    [
        ({"compile": True, "activation_memory_budget": 0.5}, "activation-budget-unused"),
        ({"targets": {"ffn": "all"}, "keep": "attention"}, "keep-unused"),
        ({"targets": {"block": "none"}, "offload": True}, "offload-unused"),
    ],
)
def test_an_option_that_the_targets_leave_idle_is_reported(settings, id):
    with warns(id):
        trainer(algorithm(**settings)).close()


def test_a_block_wrapped_twice_is_an_error():
    with raises("applied-twice"):
        trainer([algorithm(), algorithm()])
    model = Tiny()
    model.model.blocks[1] = checkpoint_wrapper(model.model.blocks[1])
    with raises("checkpointed-twice"):
        trainer(algorithm(), model)


def test_hugging_faces_checkpointing_turned_on_later_is_an_error():
    class TurnsOn(Callback):
        def after_load(self, state, logger):
            state.model.model.gradient_checkpointing_enable()

    with raises("checkpointed-twice"):
        train(algorithm(), llama(), callbacks=TurnsOn())


def test_a_layer_replaced_afterwards_is_an_error():
    run = trainer(algorithm())
    run.state.model.model.blocks[0].ffn[0] = nn.Linear(32, 128)
    with raises("modules-replaced", naming="blocks.0.ffn.0"):
        run.fit()
    run.close()


def test_gpt2s_conv1d_is_named_as_the_reason_and_it_still_checkpoints():
    def gpt2():
        torch.manual_seed(0)
        return HuggingFaceModel(GPT2LMHeadModel(GPT2Config(vocab_size=48, n_embd=32, n_layer=2, n_head=2)))

    with raises("no-fp8-layer", naming="Conv1D"):
        trainer(algorithm(), gpt2())
    assert_identical(train_hugging_face(algorithm("none"), gpt2()), train_hugging_face(None, gpt2()))


def test_generation_still_has_its_cache_and_a_filled_one_in_training_is_refused():
    model = llama()
    transform(model, algorithm().options)
    with torch.no_grad():
        cache = model.model(tokens(1), use_cache=True).past_key_values
    assert cache.get_seq_length() == 17
    with raises("kv-cache"):
        model.model(tokens(1), past_key_values=cache)
    unfilled = model.model(tokens(1), use_cache=True).past_key_values
    with torch.no_grad(), raises("kv-cache"):
        model.model(tokens(1), past_key_values=unfilled)
    assert model.eval().model(tokens(1), use_cache=True).past_key_values.get_seq_length() == 17


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("offload", [False, True])
def test_a_block_that_overwrites_its_input_is_refused(reentrant, offload):
    class Overwrites(Block):
        def forward(self, x):
            x += 1
            return super().forward(x)

    with raises("input-changed-in-place"):
        train(algorithm("none", reentrant=reentrant, offload=offload), Tiny(block=Overwrites))


@pytest.mark.parametrize("warm_up", [0, 3])
def test_a_loss_that_leaves_a_block_on_the_side_is_exact(warm_up):
    class Balances(Block):
        def forward(self, x):
            self.balance = self.ffn(x).square().mean()
            return super().forward(x)

    def run_blocks(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        for block in self.blocks:
            x = block(x) * (1 + block.balance if self.calls > warm_up else 1)
        return x

    def run(algorithms):
        return train(algorithms, Tiny(block=Balances, net=net(run_blocks)))

    assert_identical(run(algorithm("none")), run(None))
    assert_identical(run(algorithm("none", reentrant=True)), run(None))


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_error_in_a_block_leaves_nothing_of_its_checkpoint_behind(reentrant):
    """As when a run goes on after it ran out of memory, and something still holds the error."""

    class Fails(Block):
        def forward(self, x):
            raise MemoryError

    model = Tiny(block=Fails)
    transform(model, algorithm("none", reentrant=reentrant).options)
    with pytest.raises(MemoryError) as held:
        model(tokens(2))
    x = torch.ones(2, requires_grad=True)
    x.square().sum().backward()
    assert x.grad.tolist() == [2, 2] and held.value.__traceback__


def test_a_converted_model_is_not_trained_by_another_trainer():
    model = Tiny()
    train(algorithm(), model, max_duration="1ba")
    with raises("other-trainer"):
        train(None, model)


def test_layers_that_are_never_called_are_reported():
    class Bypasses(Block):
        def forward(self, x):
            return x @ self.attn.out.weight

    with warns("fp8-not-reached"):
        train(algorithm(), Tiny(block=Bypasses), max_duration="1ba")


def test_the_trainers_compile_config_is_reported():
    with warns("compile-config-unused"):
        train(algorithm("none"), compile_config={"backend": "eager"}, max_duration="1ba")


def test_a_copy_of_the_model_runs_its_own_weights():
    run = trainer(algorithm())
    run.close()
    model, batch = run.state.model.eval(), tokens(2)
    model.logger = None
    expected = model(batch)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.data.zero_()
    assert all(torch.equal(twin(batch), expected) for twin in copies)


def test_blocks_are_found_and_their_parts_named():
    blocks = find_blocks(llama())
    assert list(blocks) == [f"model.model.layers.{index}" for index in range(3)]
    block = blocks["model.model.layers.0"]
    assert parts(block)["attn"] is block.self_attn and parts(block)["ffn"] is block.mlp
    pair = nn.ModuleDict({"policy": Tiny(depth=2).model, "reference": Tiny(depth=2).model})
    assert [type(block) for block in find_blocks(pair).values()] == [Block] * 4
    assert list(find_blocks(Tiny(depth=1))) == ["model.blocks.0"]
    assert list(find_blocks(nn.Sequential(nn.Embedding(4, 16), Block(16, 0), Block(16, 0)))) == ["1", "2"]
    assert list(find_blocks(Tiny(depth=1), "Attention")) == ["model.blocks.0.attn"]
    with raises("blocks-unknown", naming="`Block`"):
        find_blocks(Tiny(), "Blok")
    with raises("blocks-not-found"):
        find_blocks(nn.Linear(2, 2))


def test_keywords_are_checked_as_the_yaml_is():
    with refuses("algorithms.fp8_ckpt.checkpont", naming="`checkpoint`"):
        FP8Checkpointing(checkpont={})


@pytest.mark.parametrize(
    ("given", "yaml", "expected"),
    [
        ({}, {"fsdp_config": {"activation_checkpointing": False}}, {"checkpoint": {"targets": "none"}}),
        (
            {"checkpoint": {"targets": 1}},
            {"fsdp_config": {"activation_checkpointing": False}},
            {"checkpoint": {"targets": 1}},
        ),
        ({"budget": "auto"}, {"fsdp_config": {"activation_checkpointing": False}}, {"budget": "auto"}),
        (
            {},
            {"fsdp_config": {"activation_checkpointing_reentrant": True, "activation_cpu_offload": True}},
            {"checkpoint": {"reentrant": True, "offload": True}},
        ),
        (
            {},
            {"model": {"activation_checkpointing_target": {"mptblock": 2, "grouped_query_attention": "last-1"}}},
            {"checkpoint": {"targets": {"block": "first-2", "attn": "last-1"}}},
        ),
        ({}, {"compile_config": {}}, {"compile": True}),
        ({"compile": False}, {"compile_config": {"mode": "default"}}, {"compile": False}),
        ({}, {"precision_config": {"margin": 1}}, {"fp8": {"recipe": "delayed"}}),
    ],
)
def test_what_is_not_given_follows_the_rest_of_the_yaml(given, yaml, expected):
    assert inherit(given, yaml).given() == expected
