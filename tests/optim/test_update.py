import copy

import pytest
import torch
from torch import nn

from composer_ext import AdamMini
from tests.expect import raises
from tests.memory import peak_bytes
from tests.optim.models import Decoder, backward, distance, hugging_face, train


@pytest.mark.parametrize("whole_v", [False, True])
@pytest.mark.parametrize("settings", [{"num_key_value_heads": 4}, {"num_key_value_heads": 2, "mlp_bias": True}])
def test_matches_the_authors_package_on_a_llama(settings, whole_v):
    from adam_mini import Adam_mini  # Here, since a machine that runs only the GPU test need not have it.

    model = hugging_face("llama", intermediate_size=40, num_hidden_layers=2, **settings)
    start, theirs = copy.deepcopy(model), copy.deepcopy(model)
    heads = {"dim": 24, "n_heads": 4, "n_kv_heads": settings["num_key_value_heads"]}
    oracle = Adam_mini(theirs.named_parameters(), betas=(0.9, 0.95), weight_decay=0.1, verbose=False, **heads)
    if whole_v:
        oracle.wv_names = set()
    train(theirs, oracle, range(20))
    train(model, AdamMini(model, whole_v=whole_v), range(20))
    assert distance(model.state_dict(), theirs.state_dict()) < 1e-6
    assert distance(model.state_dict(), start.state_dict()) > 1e-2


@pytest.mark.parametrize("whole_v", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 3])
def test_fused_qkv_matches_the_same_weights_split_in_three(kv_heads, whole_v):
    def split_up(model):
        weights = model.state_dict()
        for name in [name for name in weights if "Wqkv" in name]:
            parts = weights.pop(name).split(model.blocks[0].attn.widths)
            weights |= {name.replace("Wqkv", f"W{kind}"): part for kind, part in zip("qkv", parts, strict=True)}
        return weights

    fused, split = Decoder(kv_heads=kv_heads), Decoder(kv_heads=kv_heads, fused=False)
    split.load_state_dict(split_up(fused))
    for model in (fused, split):
        train(model, AdamMini(model, whole_v=whole_v), range(20))
    assert distance(split_up(fused), split.state_dict()) < 1e-6


def test_blocks_of_one_element_are_adamw():
    model, theirs = Decoder(), Decoder()
    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(1, 0), (2, 0.1)]
    ]
    train(theirs, torch.optim.AdamW(groups, betas=(0.9, 0.95)), range(10))
    train(model, AdamMini(model, partition={"*": "element"}), range(10))
    assert distance(model.state_dict(), theirs.state_dict()) < 1e-6


def test_a_parameter_without_gradient_is_left_alone_and_keeps_its_own_count():
    def two_layers():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
        return model, AdamMini(model)

    (late, late_optimizer), (fresh, fresh_optimizer) = two_layers(), two_layers()
    x = torch.randn(3, 4)
    for _ in range(3):
        late[2](x).square().sum().backward()
        late_optimizer.step()
    assert distance(late[:2].state_dict(), fresh[:2].state_dict()) == 0
    for model, optimizer in [(late, late_optimizer), (fresh, fresh_optimizer)]:
        (model[:2](x) * x).sum().backward()
        optimizer.step()
    assert distance(late[:2].state_dict(), fresh[:2].state_dict()) == 0


def test_a_frozen_parameter_has_no_state_until_it_thaws():
    model = Decoder()
    weight = model.embedding.weight.requires_grad_(False)
    before, optimizer = weight.clone(), AdamMini(model)
    train(model, optimizer, range(2))
    assert torch.equal(weight, before) and weight not in optimizer.state
    weight.requires_grad_(True)
    train(model, optimizer, range(1))
    assert not torch.equal(weight, before) and optimizer.state[weight]["step"] == 1


def test_a_closure_gives_the_gradients_and_the_result():
    model, other = Decoder(), Decoder()
    assert AdamMini(model).step(lambda: backward(model, 0)) > 0
    train(other, AdamMini(other), [0])
    assert distance(model.state_dict(), other.state_dict()) == 0


def test_a_copy_trains_on_like_the_original():
    model = Decoder()
    optimizer = AdamMini(model, whole_v=True)
    train(model, optimizer, range(2))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, range(2))
    train(twin, twin_optimizer, range(2))
    assert distance(model.state_dict(), twin.state_dict()) == 0


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_step_allocates_less_than_the_smallest_matrix(kind):
    model = hugging_face(kind, hidden_size=256, intermediate_size=256)
    optimizer = AdamMini(model)
    backward(model, 0)
    optimizer.step()
    assert 0 < peak_bytes(optimizer.step) < 256 * 256 * 4 / 2


def test_parameters_replaced_behind_its_back_stop_the_step():
    with torch.device("meta"):
        model = Decoder()
    optimizer = AdamMini(model)
    model.to_empty(device="cpu")
    with raises("adam-mini-stray-parameters"):
        optimizer.step()


def test_sparse_gradients_are_refused():
    model = nn.Embedding(4, 4, sparse=True)
    model(torch.tensor([1])).sum().backward()
    with raises("adam-mini-parameter"):
        AdamMini(model).step()


@pytest.mark.parametrize(
    ("settings", "id", "naming"),
    [
        ({"lr": -1}, "settings", "optimizer.lr"),
        ({"betas": (0.9, 1.0)}, "settings", "optimizer.betas.1"),
        ({"eps": 0}, "settings", "optimizer.eps"),
        ({"weight_decay": float("nan")}, "settings", "optimizer.weight_decay"),
        ({"partition": {"Wqkv": "rows"}}, "settings", "`row`"),
        ({"partition": {"Wqvk": "row"}}, "glob-unmatched", "`Wqkv`"),
        ({"partition": {"Wqkv": 3}}, "adam-mini-head-size", "20 rows"),
    ],
)
def test_wrong_settings_are_named(settings, id, naming):
    with raises(id, naming):
        AdamMini(Decoder(), **settings)


def test_bare_parameters_are_refused():
    with raises("adam-mini-needs-model"):
        AdamMini(Decoder().parameters())


@pytest.mark.gpu
def test_a_gpu_matches_the_cpu():
    model, on_gpu = Decoder(), Decoder().cuda()
    optimizers = AdamMini(model), AdamMini(on_gpu)
    for step in range(5):
        model.zero_grad()
        backward(model, step)
        for source, target in zip(model.parameters(), on_gpu.parameters(), strict=True):
            target.grad = source.grad.cuda()
        for optimizer in optimizers:
            optimizer.step()
    assert distance(model.state_dict(), on_gpu.cpu().state_dict()) < 1e-6
