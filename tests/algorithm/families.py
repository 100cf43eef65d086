"""Build a tiny model of any of transformers' causal-LM families, by shrinking its default config."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 8_000_000
_SIZES = {
    64: "vocab_size vocab_size_per_layer_input intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim "
    "encoder_ffn_dim ffn_hidden_size intermediate_size_mlp shared_intermediate_size max_position_embeddings "
    "n_positions dense_intermediate_size d_inner",
    32: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim moe_intermediate_size lru_width "
    "shared_expert_intermediate_size attention_hidden_size expert_ffn_hidden_size embedding_dim",
    16: "head_dim global_head_dim kv_channels d_head v_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim index_head_dim mamba_d_head mamba_head_dim mamba_headdim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size laurel_rank",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts num_local_experts "
    "n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads "
    "index_n_heads num_kv_shared_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
# Some configs leave these empty, and their models can't do without.
_NEEDED = {"num_key_value_heads", "head_dim", "num_experts_per_tok"}
# Where the sizes above contradict each other, or the defaults leave out what makes the family special.
_OWN = {
    "codegen": {"n_head": 4},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "activation_sparsity_pattern": [0.0] * 4,
        "intermediate_size": 64,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1]},
    "mamba2": {"num_heads": 4},
    "cpmant": {"dim_head": 16, "dim_ff": 64},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jetmoe": {"num_attention_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mega": {"bidirectional": False},
    # Its dropout takes a seed from the system, so no two runs would be equal.
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 8,
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "roc_bert": {"pronunciation_vocab_size": 8, "shape_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"use_mamba_kernels": False, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 4, "use_mem_eff_path": False},
}


def _shrunk(config):
    settings, stated = {}, config.to_dict()
    depth = next((stated[key] for key in ("num_hidden_layers", "num_layers") if stated.get(key)), None)
    for key, value in stated.items():
        if isinstance(inner := vars(config).get(key), transformers.PretrainedConfig):
            settings[key] = _shrunk(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
        elif key in _SIZE_OF and (type(value) is int or (value is None and key in _NEEDED)):
            settings[key] = 0 if value == 0 else _SIZE_OF[key]
        elif key.endswith("_token_id") and type(value) is int:
            settings[key] = min(value, 2)
        elif isinstance(value, list) and len(value) == depth:
            settings[key] = [_SIZE_OF[key]] * 4 if key in _SIZE_OF else [value[0], value[-1]] * 2
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    return settings


def tiny_model(family):
    """In train mode, with its defaults for the cache and for dropout. Raises if it can't be built so."""
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**_shrunk(kind()) | _OWN.get(family, {}))
    if "is_decoder" in vars(config):
        config.is_decoder = True
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).train()
