"""Four tiny mixtures of experts. transformers 4 keeps experts in lists, and transformers 5 stacks them."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

VOCABULARY = 64
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
_AUXILIARY_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
# The key for the number of experts, and the family's other keys.
_FAMILIES = {
    "mixtral": ("num_local_experts", {"head_dim": 16, **_AUXILIARY_LOSS}),
    "qwen3_moe": ("num_experts", {"moe_intermediate_size": 64, "norm_topk_prob": True, **_AUXILIARY_LOSS}),
    # Its first block is dense, its second has a shared expert, and it has no auxiliary loss.
    "deepseek_v3": (
        "n_routed_experts",
        {
            "moe_intermediate_size": 64,
            "first_k_dense_replace": 1,
            "n_group": 1,
            "topk_group": 1,
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 16,
            "v_head_dim": 32,
        },
    ),
    # Its experts have biases, and their matrices are transposed.
    "gpt_oss": ("num_local_experts", {"head_dim": 16, "sliding_window": 8, **_AUXILIARY_LOSS}),
}

# For `parametrize`.
FAMILIES = [
    pytest.param(name, marks=pytest.mark.skipif(name not in CONFIG_MAPPING, reason=f"this transformers has no {name}"))
    for name in _FAMILIES
]
# For loops, as on ranks.
AVAILABLE = [name for name in _FAMILIES if name in CONFIG_MAPPING]


def config_of(family, experts=4, top_k=2, **keys):
    count_key, own = _FAMILIES.get(family, ("num_experts", {}))
    return AutoConfig.for_model(family, **_SIZES | own | {count_key: experts, "num_experts_per_tok": top_k} | keys)


def mixture(family, seed=0, **keys):
    """transformers' own model, in training mode. The same arguments give the same weights."""
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config_of(family, **keys)).train()


def token_ids(rows=2, length=16, seed=1):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def gradients(model, run=lambda loss: loss().backward()):
    """Of one batch, with its loss among them. An idle expert's are zeros, where transformers 4 leaves none."""
    losses = []

    def loss():
        losses.append(model(input_ids=token_ids(), labels=token_ids()).loss)
        return losses[-1]

    torch.manual_seed(2)
    run(loss)
    found = {name: torch.zeros_like(it) if it.grad is None else it.grad for name, it in model.named_parameters()}
    return found | {"loss": losses[-1].detach()}


def worst_gap(actual, expected):
    """The largest relative error of any gradient that is not tiny beside the others."""
    largest = max(tensor.norm() for name, tensor in expected.items() if name != "loss")
    return max((actual[name] - tensor).norm() / max(tensor.norm(), largest / 100) for name, tensor in expected.items())
