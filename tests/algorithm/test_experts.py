"""Mixtures of experts: equal to transformers' without FP8, close to it in FP8, and exact under checkpointing."""

import functools
import warnings

import pytest
import torch
import transformers
from composer.algorithms import SAM
from composer.models import HuggingFaceModel
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from composer_ext.compat.hf import IS_5
from composer_ext.core.transform import transform
from composer_ext.errors import ComposerExtWarning
from tests.expect import raises, warns
from tests.mixtures import FAMILIES, gradients, mixture, token_ids, worst_gap
from tests.tiny import QUICK_COMPILE, algorithm, assert_identical, train

IN_LISTS = not IS_5
only_lists = pytest.mark.skipif(not IN_LISTS, reason="this transformers stacks its experts")
only_stacks = pytest.mark.skipif(IN_LISTS, reason="this transformers keeps its experts in lists")
# Each microbatch leaves most experts idle.
FEW_TOKENS = {
    "train_dataloader": [dict.fromkeys(("input_ids", "labels"), token_ids(2, 2, seed)) for seed in range(3)],
    "max_duration": "3ba",
    "device_train_microbatch_size": 1,
}


def prepared(model, backend="none", recipe="tensorwise", **settings):
    return transform(model, algorithm(backend, recipe, **{"targets": "none"} | settings).options)


@functools.cache
def expected(family, **keys):
    return gradients(mixture(family, **keys))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("keys", [{}, {"experts": 48, "top_k": 1}], ids=["busy", "idle"])
def test_without_fp8_the_loss_and_gradients_are_transformers(family, keys):
    applied = prepared(mixture(family, **keys), "emulated")
    assert applied.experts and not applied.conversion.ungrouped
    assert list(applied.model.state_dict()) == list(mixture(family, **keys).state_dict())
    applied.switch.on = False
    torch.testing.assert_close(gradients(applied.model), expected(family, **keys), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mixtral", {"router_jitter_noise": 0.2}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 32, "moe_intermediate_size": 32}),
        ("phimoe", {}),
        ("minimax", {"router_jitter_noise": 0.2, "head_dim": 16}),  # The jitter reaches its residual.
    ],
)
def test_other_ways_to_route_give_transformers_result_or_keep_its_loop(family, keys):
    def build():
        if family in ("mixtral", "qwen3_moe"):
            return mixture(family, **keys)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(family, vocab_size=64, num_hidden_layers=1, **sizes, **keys)
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).train()

    applied = prepared(build(), targets="all")
    assert bool(applied.experts) != (family == "phimoe" and IN_LISTS)
    torch.testing.assert_close(gradients(applied.model), gradients(build()), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ["none", "emulated"])
def test_checkpointing_changes_no_bit(family, backend):
    plain = gradients(prepared(mixture(family), backend).model)
    for settings in ({}, {"reentrant": True}, {"keep": "matmuls"}, {"reentrant": True, "targets": {"ffn": "all"}}):
        applied = prepared(mixture(family), backend, **{"targets": "all"} | settings)
        applied.guard.arm(not settings)
        assert_identical(gradients(applied.model), plain)
        assert not applied.guard.mismatches("cpu").any()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
def test_experts_in_fp8_are_near_fp32_and_eval_has_no_fp8(family, recipe):
    # Every token goes to every expert, so that rounding can change no choice.
    exclude = ["self_attn"]
    applied = prepared(mixture(family, top_k=4), "emulated", recipe, fp8={"exclude": exclude})
    assert all(experts.matmul.is_fp8 for experts in applied.experts.values())
    assert 0.005 < worst_gap(gradients(applied.model), expected(family, top_k=4)) < 0.2
    logits = [model.eval()(token_ids()).logits for model in (applied.model, mixture(family, top_k=4))]
    torch.testing.assert_close(*logits)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_routes_as_its_forward_did(family, reentrant):
    """Here it sees the router's weights negated, and by itself would pick the experts that the forward did not."""
    applied = prepared(mixture(family), targets="all", reentrant=reentrant)
    routed = []
    list(applied.experts.values())[-1].observe = lambda stage, rows, output, groups: routed.append(groups.row_of_slot)
    loss = applied.model(input_ids=token_ids(), labels=token_ids()).loss
    list(applied.mixtures.values())[-1].router.weight.data.neg_()
    loss.backward()
    assert len(routed) >= 3 and torch.equal(routed[0], routed[2])


@pytest.mark.parametrize(
    "settings",
    [
        {"targets": "all"},
        *(pytest.param(it, marks=pytest.mark.slow) for it in ({"targets": "all", "reentrant": True}, {})),
    ],
    ids=str,
)
def test_blocks_compile_into_one_graph_that_saves_the_choices_and_no_copy_of_the_experts(settings):
    def build(**more):
        return prepared(mixture("qwen3_moe", experts=5, top_k=3), "emulated", fp8={"exclude": ["self_attn"]}, **more)

    applied, saved = build(compile=QUICK_COMPILE | {"fullgraph": True}, **settings), []
    in_blocks = []
    applied.model.model.norm.register_forward_pre_hook(lambda *_: in_blocks.extend(saved))
    applied.guard.arm()
    with (
        warnings.catch_warnings(action="error", category=ComposerExtWarning),
        torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it),
    ):
        actual = gradients(applied.model)
    assert worst_gap(actual, gradients(build().model)) < 1e-4  # The auxiliary loss is part of it.
    weights = {weight.untyped_storage().data_ptr() for weight in applied.model.parameters()}
    saved = [it for it in saved if it.untyped_storage().data_ptr() not in weights]
    assert not [it.shape for it in saved if it.dim() == 3 and len(it) in (5, 10) and it.numel() >= 5 * 32 * 64]
    if settings == {"targets": "all"}:
        assert [tuple(it.shape) for it in in_blocks if it.dtype == torch.int64].count((32, 3)) == 2
        assert not [it for it in saved if it.dim() == 2 and len(it) == (96 // 16 + 5) * 16]  # The groups' rows.


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 4), nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        weights, choices = self.gate(x).softmax(-1).topk(1)
        self.note(choices)
        return sum(expert(x) * weights * (choices == at) for at, expert in enumerate(self.experts))


@pytest.mark.parametrize("reentrant", [False, True])
def test_so_does_one_of_a_mixture_that_picks_in_its_own_forward(reentrant):
    model, routed = nn.Sequential(HandWritten(), HandWritten()), []
    model[0].note, model[1].note = len, routed.append
    loss = prepared(model, targets="all", reentrant=reentrant).model(torch.randn(16, 32)).sum()
    model[1].gate.weight.data.neg_()
    loss.backward()
    assert len(routed) == 2 and torch.equal(*routed)


@only_lists
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"reentrant": True}),
        ("deepseek_v3", {}),
        ("olmoe", {}),  # Its loop gives an idle expert zeros, so that one decays.
        pytest.param("mixtral", {"compile": QUICK_COMPILE | {"fullgraph": True}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_weight_decay_and_momentum_treat_an_idle_expert_as_under_transformers_loop(family, settings):
    """A row's last token has no loss, so some experts get tokens and a gradient of zero. Those are not idle."""
    ours, theirs = (HuggingFaceModel(mixture(family, experts=8, top_k=1)) for _ in range(2))
    torch.testing.assert_close(
        train([algorithm("none", **settings)], ours, **FEW_TOKENS), train([], theirs, **FEW_TOKENS), rtol=0, atol=1e-5
    )


@only_lists
def test_sam_moves_back_an_expert_that_only_one_of_its_passes_used():
    model, before = (HuggingFaceModel(mixture("mixtral", experts=8, top_k=1)) for _ in range(2))
    standing_still = torch.optim.SGD(model.parameters(), lr=0)
    after = train([algorithm("none"), SAM(rho=1)], model, optimizers=standing_still, **FEW_TOKENS)
    torch.testing.assert_close(after, before.state_dict())


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_layers_output_may_be_added_to_in_place_as_llama_4_does(recipe):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32, bias=False)) for _ in range(2))), torch.randn(16, 32)
    prepared(model, "emulated", recipe)
    results = (
        torch.autograd.grad(add(model(x), x).sin().sum(), model[0][0].weight) for add in (Tensor.add_, Tensor.add)
    )
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_frozen_experts_pass_the_same_gradients_on():
    trained, frozen = (prepared(mixture("mixtral"), "emulated") for _ in range(2))
    for found in frozen.mixtures.values():
        for parameter in found.parameters():
            parameter.requires_grad_(False)
    expected = {name: it * (".experts." not in name) for name, it in gradients(trained.model).items()}
    assert_identical(gradients(frozen.model), expected)


def test_excluded_experts_are_grouped_without_fp8():
    applied = prepared(mixture("qwen3_moe"), "emulated", fp8={"exclude": ["layers.0.mlp.experts"]})
    assert [experts.matmul.recipe for experts in applied.experts.values()] == ["", "rowwise"]
    assert applied.conversion.skipped["model.layers.0.mlp.experts"] == "matched by `exclude`"


@only_lists
def test_experts_that_are_partly_excluded_or_hooked_keep_the_models_loop():
    model, calls = mixture("qwen3_moe"), []
    model.model.layers[1].mlp.experts[0].register_forward_hook(lambda *_: calls.append(1))
    applied = prepared(model, "emulated", fp8={"exclude": ["layers.0.*.down_proj"]})
    gradients(model)
    assert calls and not applied.experts and "not grouped" in applied.rows()["Experts"]
    assert sum(".experts." in name for name in applied.layers) == 4 * 2 + 4 * 3


@only_lists
def test_a_later_hook_or_fsdp_unit_on_an_expert_is_reported():
    applied = prepared(mixture("mixtral"))
    next(iter(applied.mixtures.values())).module.experts[0].register_forward_hook(lambda *_: None)
    with warns("expert-hooks-skipped"):
        applied.verify()
    expert = next(iter(applied.mixtures.values())).module.experts[1]
    expert.__class__ = type("Sharded", (FSDPModule, type(expert)), {})  # As `fully_shard` marks it.
    with raises("experts-as-units"):
        applied.verify()


@only_stacks
def test_an_implementation_that_the_user_chose_stays_without_fp8_and_the_config_is_untouched():
    model = mixture("mixtral")
    model.set_experts_implementation("eager")
    assert not prepared(model).experts
    model = mixture("mixtral")
    before = model.config._experts_implementation
    assert prepared(model).experts and model.config._experts_implementation == before


def test_a_grouped_form_that_differs_is_not_used(monkeypatch):
    monkeypatch.setattr("composer_ext.core.grouped.layer.GroupedExperts.finish", lambda _, __, rows, ___: rows * 1.01)
    monkeypatch.setattr("composer_ext.core.grouped.stacks.StackedExperts.finish", lambda _, __, rows, ___: rows * 1.01)
    applied = prepared(mixture("mixtral"))
    assert not applied.experts and len(applied.conversion.ungrouped) == 2


def test_a_router_stays_out_of_fp8_whatever_it_is_called_unless_included():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.up_proj, self.valve = nn.Linear(32, 16), nn.Linear(32, 1)
            self.pool = nn.ModuleList(nn.ModuleDict({"gate": nn.Linear(32, 32)}) for _ in range(16))

    def chosen(**fp8):
        model = nn.ModuleList([Mixture(), Mixture()])
        return prepared(model, "emulated", fp8=fp8).conversion

    conversion = chosen()
    assert "router" in conversion.skipped["0.up_proj"] and conversion.skipped["0.valve"] == "a gate"
    assert "0.pool.3.gate" in conversion.layers
    assert "0.up_proj" in chosen(include=["up_proj"]).layers
    with raises("include-unused", "valve"):
        chosen(include=["valve"])
