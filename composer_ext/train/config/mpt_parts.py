"""MPT's `attn_config`, `ffn_config` and `init_config`, with llm-foundry's keys and defaults."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from composer_ext.core.unsupported import FOUNDRY_ROUTE, left_to_foundry, refusing
from composer_ext.core.validation import Problem, Section, any_case

Probability = Annotated[float, Field(ge=0, lt=1)]

_MOE = f"Mixtures of experts train here as Hugging Face models, and MPT's are left to llm-foundry. {FOUNDRY_ROUTE}"
_REFUSED_FFNS = dict.fromkeys(("mb_moe", "mb_dmoe", "torch_dmoe"), _MOE) | {
    "te_ln_mlp": "Use `mptmlp`, whose layers `fp8_ckpt` converts to Transformer Engine's. "
    f"To keep te_ln_mlp's parameter names: {FOUNDRY_ROUTE}",
    "mptgeglu": "This is now called `mptglu`.",
}
_TRITON = "That kernel fails on torch 2, and llm-foundry has dropped it. Use `flash`: same weights, same maths."


class DailRopeConfig(Section):
    type: Annotated[str, any_case("original", "xpos")] = "original"
    """`xpos` also damps distant positions."""
    xpos_scale_base: PositiveFloat = 512
    """The distance over which xpos damps."""
    pos_idx_in_fp32: Annotated[Any, left_to_foundry("positions counted in 16 bits", True)] = None


class HFRopeConfig(Section):
    type: Annotated[str, any_case("no_scaling", "linear", "dynamic", "llama3")] = "no_scaling"
    """How positions are stretched. `dynamic` stretches only beyond max_seq_len, so never in training."""
    factor: Annotated[float, Field(ge=1)] = 1.0
    """By how much."""
    low_freq_factor: PositiveFloat | None = None
    """For llama3: waves with fewer turns than this over the original length are stretched fully."""
    high_freq_factor: PositiveFloat | None = None
    """For llama3: waves with more turns than this are left alone."""
    original_max_position_embeddings: PositiveInt | None = None
    """For llama3: the original length."""

    def conflicts(self) -> Iterator[Problem]:
        for key in ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"):
            if (getattr(self, key) is None) == (self.type == "llama3"):
                yield key, "`type: llama3` needs this key, and no other type takes it."
        if self.low_freq_factor and self.high_freq_factor and self.high_freq_factor <= self.low_freq_factor:
            yield "high_freq_factor", "This must be greater than `low_freq_factor`."
        if self.type == "no_scaling" and self.factor != 1:
            yield "factor", "`type: no_scaling` ignores this. Choose a type that scales, such as `linear`."


class AttentionConfig(Section):
    attn_type: Annotated[str, any_case("multihead_attention", "multiquery_attention", "grouped_query_attention")] = (
        "multihead_attention"
    )
    """`multihead_attention`, `multiquery_attention` or `grouped_query_attention`."""
    kv_n_heads: PositiveInt | None = None
    """Heads of keys and values, for grouped-query attention."""
    attn_impl: Annotated[str, any_case("auto", "cudnn", "flash", "torch"), refusing({"triton": _TRITON})] = "flash"
    """`auto` is the fastest kernel installed. `cudnn` and `flash` put that one first. `torch` leaves it to SDPA."""
    attn_pdrop: Probability = 0.0
    """Dropout on attention weights."""
    qk_ln: bool = False
    """LayerNorm on queries and keys, over all heads."""
    qk_gn: bool = False
    """LayerNorm on queries and keys, head by head."""
    fused_qkv: bool = True
    """One layer, Wqkv, in place of Wq, Wk and Wv."""
    clip_qkv: NonNegativeFloat | None = None
    """Clamp queries, keys and values to this size."""
    softmax_scale: PositiveFloat | None = None
    """Multiplies the scores; (d_model / n_heads) ** -0.5 when null."""
    attn_logit_softcapping: PositiveFloat | None = None
    """Bounds the scores with tanh."""
    attn_uses_sequence_id: bool = False
    """Tokens attend only within their own document. Packed fine-tuning examples are always kept apart."""
    sliding_window_size: Annotated[int, Field(ge=-1)] = -1
    """How many earlier tokens each token sees; all when -1."""
    alibi: bool = False
    """ALiBi positions."""
    alibi_bias_max: PositiveFloat = 8
    """The gentlest ALiBi slope is 2 ** -alibi_bias_max."""
    rope: bool = False
    """Rotary positions."""
    rope_theta: PositiveFloat = 10000
    """Their base."""
    rope_impl: Annotated[str, any_case("dail", "hf")] = "dail"
    """Which of the two sections below applies. Neither needs a further package."""
    rope_dail_config: DailRopeConfig = DailRopeConfig()
    rope_hf_config: HFRopeConfig = HFRopeConfig()
    nope: Annotated[Any, left_to_foundry("blocks without positions", False)] = None
    kv_dim: Annotated[Any, left_to_foundry("cross-attention")] = None
    attn_temperature_tuning: Annotated[
        Any, left_to_foundry("temperature tuning", {"floor_scale": 8192, "attn_scale": 0})
    ] = None

    def conflicts(self) -> Iterator[Problem]:
        if (self.kv_n_heads is None) == (self.attn_type == "grouped_query_attention"):
            yield "kv_n_heads", "`attn_type: grouped_query_attention` needs this key, and no other type takes it."
        if self.qk_ln and self.qk_gn:
            yield "qk_gn", "Choose `qk_ln` or `qk_gn`, not both."
        if self.rope and self.rope_impl == "dail" and self.rope_hf_config.type != "no_scaling":
            yield "rope_hf_config", "This applies only with `rope_impl: hf`."
        if self.rope and self.rope_impl == "hf" and self.rope_dail_config.type != "original":
            yield "rope_dail_config", "This applies only with `rope_impl: dail`."


class ActivationConfig(Section):
    name: Annotated[str, any_case("gelu", "quick_gelu", "silu", "relu", "mish", "elu", "leaky_relu", "sigmoid")] = (
        "gelu"
    )
    """`gelu`, `quick_gelu`, `silu`, `relu`, `mish`, `elu`, `leaky_relu` or `sigmoid`."""
    approximate: Annotated[str, any_case("none", "tanh")] = "none"
    """For gelu: `none` or `tanh`."""

    def conflicts(self) -> Iterator[Problem]:
        if self.approximate != "none" and self.name != "gelu":
            yield "approximate", f"Only gelu has an approximation, not {self.name}."


class FFNConfig(Section):
    ffn_type: Annotated[str, any_case("mptmlp", "mptglu"), refusing(_REFUSED_FFNS)] = "mptmlp"
    """`mptmlp`, or `mptglu` with a gate."""
    ffn_hidden_size: PositiveInt | None = None
    """Its width, in place of d_model × expansion_ratio."""
    ffn_act_fn: ActivationConfig = ActivationConfig()


class InitConfig(Section):
    name: Annotated[
        str,
        any_case(
            *("kaiming_normal_", "kaiming_uniform_", "xavier_normal_", "xavier_uniform_"),
            *("baseline_", "small_init_", "neox_init_", "default_"),
        ),
    ] = "kaiming_normal_"
    """`kaiming_` or `xavier_` with `normal_` or `uniform_`; `baseline_`, `small_init_`, `neox_init_`, `default_`."""
    fan_mode: Annotated[str, any_case("fan_in", "fan_out")] = "fan_in"
    """For kaiming."""
    init_nonlinearity: Annotated[str, any_case("relu", "leaky_relu", "linear", "tanh", "sigmoid", "selu")] = "relu"
    """For kaiming."""
    init_gain: NonNegativeFloat = 0.0
    """xavier's gain, or kaiming's negative slope."""
    init_std: PositiveFloat | None = None
    """For baseline_: the standard deviation."""
    init_div_is_residual: bool | PositiveFloat = True
    """Divides the layers that write to the residual stream: by sqrt(2 × n_layers) when true."""
    emb_init_std: NonNegativeFloat | None = None
    """Initialise embeddings from a normal distribution with this standard deviation."""
    emb_init_uniform_lim: NonNegativeFloat | tuple[float, float] | None = None
    """Initialise embeddings uniformly within this limit, or between these two."""

    def conflicts(self) -> Iterator[Problem]:
        if (self.init_std is None) == (self.name == "baseline_"):
            yield "init_std", "`name: baseline_` needs this key, and no other scheme takes it."
        if self.name.startswith("xavier") and not self.init_gain:
            yield "init_gain", "With a gain of 0, xavier sets every weight to zero. Give one, such as 1.0."
        if self.emb_init_std is not None and self.emb_init_uniform_lim is not None:
            yield "emb_init_uniform_lim", "Choose this or `emb_init_std`, not both."
