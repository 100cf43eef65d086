"""Build each row's block, and count one forward and backward of it."""

import json
import logging
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _insert_module_state, _State

from benchmarks import peer_blocks
from benchmarks.counts.ledger import LEDGER, Counts
from benchmarks.peer_blocks import Shape

BF16 = torch.bfloat16


def count(
    block: nn.Module,
    shape: Shape,
    forward: Callable[[Tensor], Any] | None = None,
    context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    after_backward: Callable[[], None] = lambda: None,
    dtype: torch.dtype = BF16,
) -> Counts:
    """The third microbatch, by when everything is compiled and set up. FSDP would have taken earlier gradients away."""
    for stance in ("default", "default", "fail_on_recompile"):
        block.zero_grad()
        x = torch.empty(shape.batch, shape.length, shape.width, dtype=dtype, requires_grad=True)
        LEDGER.counts = Counts()
        with torch.compiler.set_stance(stance):
            with context():
                output = (forward or block)(x)
            # The gradient is made where the block below would make it, so that nothing else holds it.
            _Loss.apply(output[0] if isinstance(output, tuple) else output).backward(torch.empty(()))
        after_backward()
    leaves = [("the input", x), *block.named_parameters()]
    if without := [name for name, leaf in leaves if leaf.numel() and leaf.grad is None]:
        raise RuntimeError(f"No gradient reached {without}, so the count would be too low")
    counts, LEDGER.counts = LEDGER.counts, Counts()  # Building the next row's block must not add to these.
    return counts


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor) -> Tensor:
        context.like = {"size": output.shape, "dtype": output.dtype}
        return torch.empty(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> Tensor:
        return torch.empty(**context.like)


def show_as_fsdp2_unit(block: nn.Module) -> None:
    """TE's layers look for this, and then cast each weight anew for backward instead of holding it in FP8."""
    for parameter in block.parameters():
        parameter.data = torch.empty_like(parameter)  # FSDP2 gathers each into memory of its own.
    state = _State()
    _insert_module_state(block, state)
    block._get_fsdp_state = lambda: state


def ours(shape: Shape, settings: dict[str, Any], fsdp2: bool, dtype: torch.dtype) -> Counts:
    from composer_ext.core.fusion.compile_around import compiled_where_it_pays
    from composer_ext.core.options import Options
    from composer_ext.core.transform import transform

    with LEDGER.paused():  # Choosing the loss, the attention and what to fuse takes real values, of small samples.
        model = _our_model(shape).to(dtype).to_empty(device="cpu").train()
        applied = transform(model, compiled_where_it_pays(Options.model_validate(settings), model))
    for reason in applied.fusions.reasons():
        print(f"Not fused: {reason}", file=sys.stderr)
    (block,) = applied.blocks.values()
    if fsdp2:
        show_as_fsdp2_unit(block)

    def context() -> AbstractContextManager[Any]:
        applied.backend.start_step()
        return applied.autocast("cpu", BF16, training=True)

    with context():
        args, kwargs = _other_arguments(model, block, shape)
    return count(block, shape, lambda x: block(x, *args, **kwargs), context, applied.backend.finish_microbatch, dtype)


def _our_model(shape: Shape) -> nn.Module:
    """A model of one block, as the train script builds it, on the meta device."""
    from composer_ext.train.config.load import load_config
    from composer_ext.train.config.model import HFConfig
    from composer_ext.train.models.build import build_model

    if not shape.llama:
        return build_model(load_config("mpt-3b", ["model.n_layers=1"]).model, meta=True)
    llama = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": shape.width,
        "intermediate_size": shape.ffn_width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": shape.length,
    }
    logging.getLogger("composer.models.huggingface").setLevel(logging.ERROR)  # It asks for a tokenizer.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama))
        config = HFConfig(name="hf_causal_lm", pretrained_model_name_or_path=folder, pretrained=False)
        return build_model(config, meta=True)


class _Reached(Exception):
    pass


def _other_arguments(model: nn.Module, block: nn.Module, shape: Shape) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the model passes to its blocks beside the hidden states. It is made once for all blocks, so not counted."""
    from composer_ext.train.models.attention import AttentionInputs
    from composer_ext.train.models.attention_choice import Machine, Needs, choose

    seen = []

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen.append((args[1:], kwargs))
        raise _Reached

    with block.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        model({"input_ids": torch.zeros(shape.batch, shape.length, dtype=torch.long)})
    needs = Needs(shape.heads, shape.kv_heads, shape.head_width)
    kernel = choose("auto", needs, Machine(generation=9, torch_accepts=("cudnn", "flash"))).kernel  # An H100.

    def as_on_a_gpu(value: Any) -> Any:
        return value._replace(kernel=kernel) if isinstance(value, AttentionInputs) else value

    args, kwargs = seen[0]
    return tuple(map(as_on_a_gpu, args)), {name: as_on_a_gpu(value) for name, value in kwargs.items()}


def te_by_hand(shape: Shape, recipe: str, checkpointed: bool, fsdp2: bool) -> Counts:
    block = peer_blocks.TEBlock(shape, BF16, "cpu")
    if fsdp2:
        show_as_fsdp2_unit(block)
    wrapped = peer_blocks.te_checkpointed(block) if checkpointed else block
    return count(block, shape, wrapped, peer_blocks.te_autocast(recipe))


def torchtitan(shape: Shape, recipe: str, checkpointed: bool) -> Counts:
    block = peer_blocks.PlainBlock(shape, BF16, "cpu")
    return count(block, shape, peer_blocks.as_torchtitan_builds(block, recipe, checkpointed))
