"""The YAML's `model` section, with llm-foundry's keys and defaults. Nothing here imports torch."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from composer_ext.core.unsupported import FOUNDRY_ROUTE, left_to_foundry, refusing
from composer_ext.core.validation import Problem, Section, any_case, validation_error
from composer_ext.errors import did_you_mean
from composer_ext.train.config.lora import LoraSettings
from composer_ext.train.config.mpt_parts import AttentionConfig, FFNConfig, InitConfig, Probability


def _fc_name(value: Any) -> Any:
    return value["name"] if isinstance(value, Mapping) and set(value) == {"name"} else value


def _logit_scale(value: Any) -> Any:
    if value in (None, "inv_sqrt_d_model") or (isinstance(value, int | float) and value > 0):
        return value
    raise ValueError(f"Expected a positive number or inv_sqrt_d_model, got {value!r}.")


class _AnyModel(Section):
    init_device: Annotated[str, any_case("cpu", "meta", "mixed")] = "cpu"
    """Under FSDP, `meta` and `mixed` fill each shard without ever building the whole model."""
    use_train_metrics: bool = True
    """Log cross-entropy and perplexity for training batches too."""
    loss_fn: Annotated[str, any_case("fused_crossentropy", "torch_crossentropy")] = "fused_crossentropy"
    """The loss in chunks, fused with the output layer, or torch's on all the logits at once."""
    additional_train_metrics: Annotated[Any, left_to_foundry("further metrics", [])] = None
    master_weights_dtype: Annotated[Any, left_to_foundry("16-bit master weights", "fp32", "float32")] = None


class MPTConfig(_AnyModel):
    name: Literal["mpt_causal_lm"] = "mpt_causal_lm"
    d_model: PositiveInt = 2048
    """Width."""
    n_heads: PositiveInt = 16
    """Attention heads."""
    n_layers: PositiveInt = 24
    """Blocks."""
    head_dim: PositiveInt | None = None
    """Width of a head; d_model / n_heads when null."""
    expansion_ratio: PositiveFloat = 4
    """The feed-forward layer's width over d_model."""
    max_seq_len: PositiveInt = 2048
    """The longest sequence."""
    vocab_size: PositiveInt = 50368
    """Rows of the embedding: at least the tokenizer's size."""
    resid_pdrop: Probability = 0.0
    """Dropout on what attention and the feed-forward layer add to the residual stream."""
    emb_pdrop: Probability = 0.0
    """Dropout on the embeddings."""
    learned_pos_emb: bool = True
    """Learn position embeddings. ALiBi and rotary positions turn this off."""
    embedding_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Scales the gradient that reaches the embeddings through the blocks."""
    no_bias: bool = False
    """No bias in linear layers and norms."""
    attention_bias: bool | None = None
    """A bias on queries, keys and values; the opposite of `no_bias` when null."""
    norm_type: Annotated[
        str,
        any_case("layernorm", "low_precision_layernorm", "rmsnorm", "low_precision_rmsnorm"),
        refusing({"triton_rmsnorm": "Use `rmsnorm`: it has the same weights, and `compile: true` fuses it."}),
    ] = "low_precision_layernorm"
    """`layernorm` or `rmsnorm`. With `low_precision_` in front, it runs in autocast's 16 bits."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the variance in norms."""
    tie_word_embeddings: bool = True
    """The embedding is the output layer too."""
    logit_scale: Annotated[float | str | None, BeforeValidator(_logit_scale)] = None
    """Multiplies the logits: a number, or `inv_sqrt_d_model`."""
    final_logit_softcapping: PositiveFloat | None = None
    """Bounds the logits with tanh."""
    fc_type: Annotated[str, any_case("torch", "te"), BeforeValidator(_fc_name)] = "torch"
    """`te` builds torch's layers too, for `fp8_ckpt` to convert, and is refused without it."""
    activation_checkpointing_target: Any = None
    """What `fp8_ckpt` checkpoints when its own `checkpoint.targets` is not given."""
    attn_config: AttentionConfig = AttentionConfig()
    ffn_config: FFNConfig = FFNConfig()
    init_config: InitConfig = InitConfig()
    block_overrides: Annotated[Any, left_to_foundry("blocks that differ from each other")] = None
    fuse_norm_attn_norm: Annotated[Any, left_to_foundry("the norm_attn_norm layout", False)] = None
    use_cache: Annotated[Any, left_to_foundry("generation with a KV cache", False)] = None
    use_pad_tok_in_ffn: Annotated[Any, left_to_foundry("skipping padding in the feed-forward layer", True)] = None

    @property
    def head_width(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def kv_heads(self) -> int:
        attention = self.attn_config
        return 1 if attention.attn_type == "multiquery_attention" else attention.kv_n_heads or self.n_heads

    @property
    def ffn_width(self) -> int:
        return self.ffn_config.ffn_hidden_size or int(self.d_model * self.expansion_ratio)

    @property
    def learns_positions(self) -> bool:
        return self.learned_pos_emb and not (self.attn_config.alibi or self.attn_config.rope)

    def conflicts(self) -> Iterator[Problem]:
        if self.d_model % self.n_heads:
            yield "n_heads", f"{self.n_heads} heads do not divide `d_model: {self.d_model}`."
        elif self.attn_config.rope and self.head_width % 2:
            yield "attn_config.rope", f"Rotary positions need heads of even width, and these are {self.head_width}."
        if self.n_heads % self.kv_heads:
            yield "attn_config.kv_n_heads", f"{self.kv_heads} does not divide `n_heads: {self.n_heads}`."
        if not self.ffn_config.ffn_hidden_size and self.ffn_width != self.d_model * self.expansion_ratio:
            yield "expansion_ratio", "d_model × expansion_ratio is not whole. Set `ffn_config.ffn_hidden_size`."


class HFConfig(_AnyModel):
    name: Literal["hf_causal_lm"] = "hf_causal_lm"
    pretrained_model_name_or_path: str
    """A model on the Hugging Face Hub, or a folder with its config.json."""
    pretrained: bool = True
    """Load its weights. If false, the model's own code initialises them at random."""
    config_overrides: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(
        default_factory=dict
    )
    """Changes to its config, such as `num_hidden_layers: 4`."""
    trust_remote_code: bool = False
    """Run Python code from the model's repository. Needs COMPOSER_EXT_TRUST_REMOTE_CODE=1 in the environment too."""
    use_auth_token: bool = False
    """Insist on a Hugging Face token. One that you have saved is sent anyway."""
    attn_implementation: str | None = None
    """The fastest kernel installed when null; `cudnn`; or transformers' `sdpa`, `eager` or `flash_attention_2`."""
    use_flash_attention_2: bool = False
    """Use flash-attn where it can run, and SDPA otherwise."""
    allow_embedding_resizing: bool = False
    """Grow the embedding to the tokenizer's size."""
    additional_eval_metrics: Annotated[Any, left_to_foundry("further metrics", [])] = None
    peft_config: LoraSettings | None = None
    """Freeze the model, and train new LoRA adapters."""
    pretrained_lora_id_or_path: str | None = None
    """Freeze the model, and train on from these saved LoRA adapters: a name on the Hub, or a folder."""
    should_save_peft_only: Annotated[Any, left_to_foundry("checkpoints without the base model", False)] = None
    load_in_8bit: Annotated[Any, left_to_foundry("8-bit loading", False)] = None

    @property
    def has_lora(self) -> bool:
        return bool(self.peft_config or self.pretrained_lora_id_or_path)

    def conflicts(self) -> Iterator[Problem]:
        if self.trust_remote_code and os.environ.get("COMPOSER_EXT_TRUST_REMOTE_CODE") != "1":
            yield (
                "trust_remote_code",
                "A YAML alone never runs code. Remove this key, or if you trust that repository, also set "
                "COMPOSER_EXT_TRUST_REMOTE_CODE=1 in the environment.",
            )
        if self.use_flash_attention_2 and self.attn_implementation not in (None, "flash_attention_2"):
            yield "attn_implementation", "This contradicts `use_flash_attention_2: true`. Remove one of the two."
        if self.peft_config and self.pretrained_lora_id_or_path:
            yield "peft_config", "`pretrained_lora_id_or_path` brings its own settings. Remove one of the two."


_MODELS: dict[str, type[MPTConfig | HFConfig]] = {"mpt_causal_lm": MPTConfig, "hf_causal_lm": HFConfig}
_FOUNDRY_MODELS = ("hf_t5", "contrastive_lm", "finetune_embedding_model")


def _by_name(given: Any) -> Any:
    if isinstance(given, MPTConfig | HFConfig):
        return given
    if not isinstance(given, Mapping):
        raise ValueError(f"Expected a mapping of keys, got {given!r}.")
    name = given.get("name")
    if str(name) in _MODELS:
        return _MODELS[str(name)].model_validate(given)
    if name in _FOUNDRY_MODELS:
        text = f"composer-ext trains causal language models, and leaves {name} to llm-foundry. {FOUNDRY_ROUTE}"
    elif name is None:
        text = f"This key is required: {' or '.join(_MODELS)}."
    else:
        text = f"`{name}` is not a model. {did_you_mean(name, _MODELS)}"
    raise validation_error([("name", text)])


ModelConfig = Annotated[MPTConfig | HFConfig, BeforeValidator(_by_name)]
