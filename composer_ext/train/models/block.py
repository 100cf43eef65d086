"""MPT's block. All blocks run the same code on the same shapes, so one compiled graph serves them all."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_ext.train.config.model import MPTConfig
from composer_ext.train.models import flash
from composer_ext.train.models.attention import AttentionInputs, attend
from composer_ext.train.models.norms import LowPrecisionLayerNorm, build_norm
from composer_ext.train.models.positions import alibi_slopes, rotate


class Attention(nn.Module):
    def __init__(self, config: MPTConfig) -> None:
        super().__init__()
        options = config.attn_config
        self.n_heads, self.kv_n_heads, self.head_dim = config.n_heads, config.kv_heads, config.head_width
        self.widths = [heads * self.head_dim for heads in (self.n_heads, self.kv_n_heads, self.kv_n_heads)]
        self.scale = options.softmax_scale or (config.d_model / config.n_heads) ** -0.5
        self.fused, self.clip, self.dropout = options.fused_qkv, options.clip_qkv, options.attn_pdrop
        self.cap = options.attn_logit_softcapping
        self.alibi_bias_max = options.alibi_bias_max if options.alibi else None
        self.normed, self.norm_by_head = options.qk_ln or options.qk_gn, options.qk_gn

        bias = not config.no_bias
        qkv_bias = bias if config.attention_bias is None else config.attention_bias
        if self.fused:
            self.Wqkv = nn.Linear(config.d_model, sum(self.widths), qkv_bias)
        else:
            self.Wq, self.Wk, self.Wv = (nn.Linear(config.d_model, width, qkv_bias) for width in self.widths)
        if self.normed:
            # As in llm-foundry, these two ignore `norm_type` and `norm_eps`.
            self.q_ln, self.k_ln = (
                LowPrecisionLayerNorm(self.head_dim if self.norm_by_head else width, bias=bias)
                for width in self.widths[:2]
            )
        self.out_proj = nn.Linear(self.widths[0], config.d_model, bias)

    def forward(self, x: Tensor, layout: AttentionInputs) -> Tensor:
        projected = [self.Wqkv(x)] if self.fused else [self.Wq(x), self.Wk(x), self.Wv(x)]
        if self.clip:
            projected = [part.clamp(-self.clip, self.clip) for part in projected]
        mixed = self._attend(projected, layout)
        return self.out_proj(mixed.flatten(2))

    def _attend(self, projected: list[Tensor], layout: AttentionInputs) -> Tensor:
        dropout, slopes = self.dropout if self.training else 0.0, None
        if layout.kernel == "FA2" and self.alibi_bias_max:
            # The kernel wants fp32 slopes, and FSDP would round them if they came in as an argument.
            slopes = alibi_slopes(self.n_heads, self.alibi_bias_max, projected[0].device)
        packed = self.fused and self.kv_n_heads == self.n_heads and not self.normed and layout.rotary is None
        has_whole_rows = layout.split is None or layout.split.degree == 1
        # Packed, flash-attn's backward writes into views, which the compiler may turn into copies.
        if packed and has_whole_rows and layout.kernel == "FA2" and not torch.compiler.is_compiling():
            options = flash.keywords(dropout, self.scale, layout.window, self.cap, slopes)
            return flash.attend_packed(projected[0].unflatten(-1, (3, -1, self.head_dim)), layout.starts, options)
        parts = projected[0].split(self.widths, -1) if self.fused else projected
        query, key, value = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)
        if self.normed:
            query, key = self._normed(self.q_ln, query), self._normed(self.k_ln, key)
        if layout.rotary is not None:
            query, key = rotate(query, layout.rotary[0]), rotate(key, layout.rotary[1])
        return attend(query, key, value, layout, dropout=dropout, scale=self.scale, cap=self.cap, slopes=slopes)

    def _normed(self, norm: nn.Module, x: Tensor) -> Tensor:
        return norm(x if self.norm_by_head else x.flatten(2)).reshape(x.shape).to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, config: MPTConfig) -> None:
        super().__init__()
        activation, bias = config.ffn_config.ffn_act_fn, not config.no_bias
        self.activation, self.approximate = activation.name, activation.approximate
        self.gated = config.ffn_config.ffn_type == "mptglu"
        self.up_proj = nn.Linear(config.d_model, config.ffn_width, bias)
        self.down_proj = nn.Linear(config.ffn_width, config.d_model, bias)
        if self.gated:
            self.gate_proj = nn.Linear(config.d_model, config.ffn_width, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, up = self.gate_proj(x), self.up_proj(x)
            return self.down_proj(self._activate(gate) * up)
        up = self.up_proj(x)
        return self.down_proj(self._activate(up))

    def _activate(self, x: Tensor) -> Tensor:
        if self.activation == "gelu":
            return functional.gelu(x, approximate=self.approximate)
        if self.activation == "quick_gelu":
            return x * torch.sigmoid(1.702 * x)
        return getattr(functional, self.activation)(x)


class MPTBlock(nn.Module):
    def __init__(self, config: MPTConfig) -> None:
        super().__init__()
        self.norm_1 = model_norm(config)
        self.attn = Attention(config)
        self.norm_2 = model_norm(config)
        self.ffn = FeedForward(config)
        self.dropout = config.resid_pdrop

    def forward(self, x: Tensor, layout: AttentionInputs = AttentionInputs()) -> Tensor:  # noqa: B008
        # TE's layers break the graph. Dynamo compiles anew at every call if a bound method waits across a break.
        attended = self.attn(self.norm_1(x), layout)
        x = x + self._dropped(attended)
        fed_forward = self.ffn(self.norm_2(x))
        return x + self._dropped(fed_forward)

    def _dropped(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.dropout) if self.dropout and self.training else x


def model_norm(config: MPTConfig) -> nn.Module:
    return build_norm(config.norm_type, config.d_model, config.norm_eps, bias=not config.no_bias)
