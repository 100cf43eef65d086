"""The settings under which our MPT is held against llm-foundry's."""

from tests.train.models.small import GROUPED


def attention(**keys):
    return {"attn_config": keys}


def rope(**scaling):
    return attention(rope=True, rope_impl="hf", rope_theta=100, rope_hf_config=scaling)


MODELS = {
    "default": {},
    "padding": {},
    "plain loss": {"loss_fn": "torch_crossentropy"},
    "alibi": attention(alibi=True),
    "alibi, 8 heads": {"n_heads": 8, **attention(alibi=True, alibi_bias_max=4)},
    "mpt-7b": {"no_bias": True, **attention(alibi=True, attn_uses_sequence_id=True, clip_qkv=1.5)},
    "rope dail": attention(rope=True),
    "rope linear": rope(type="linear", factor=2.0),
    "rope dynamic": rope(type="dynamic", factor=2.0),
    "rope llama3": rope(
        type="llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=22
    ),
    "no positions": {"learned_pos_emb": False},
    "grouped, qk_ln": {"norm_type": "rmsnorm", "norm_eps": 1e-2, **attention(**GROUPED, qk_ln=True, rope=True)},
    "multiquery, qk_gn": {"no_bias": True, **attention(attn_type="multiquery_attention", qk_gn=True)},
    "unfused": {"head_dim": 16, "no_bias": True, "attention_bias": True, **attention(fused_qkv=False, clip_qkv=1)},
    "documents": attention(attn_uses_sequence_id=True, softmax_scale=0.2),
    "window": attention(sliding_window_size=3),
    "caps": {"final_logit_softcapping": 2.0, "logit_scale": 0.7, **attention(attn_logit_softcapping=1.5, alibi=True)},
    "glu": {
        "norm_type": "low_precision_rmsnorm",
        "ffn_config": {"ffn_type": "mptglu", "ffn_hidden_size": 80, "ffn_act_fn": {"name": "silu"}},
    },
    "quick gelu": {
        "norm_type": "layernorm",
        "expansion_ratio": 1.5,
        "ffn_config": {"ffn_act_fn": {"name": "quick_gelu"}},
    },
    "untied": {"tie_word_embeddings": False, "logit_scale": "inv_sqrt_d_model", "embedding_fraction": 0.1},
}
INITS = {
    "default": {},
    "fan out": {"name": "kaiming_uniform_", "fan_mode": "fan_out", "init_div_is_residual": False},
    "xavier": {"name": "xavier_normal_", "init_gain": 2.0, "emb_init_uniform_lim": 0.3},
    "baseline": {"name": "baseline_", "init_std": 0.02, "emb_init_std": 0.5, "init_div_is_residual": 3.0},
    "small": {"name": "small_init_"},
    "neox": {"name": "neox_init_"},
    "torch": {"name": "default_"},
}
