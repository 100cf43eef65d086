"""Time a peer's MPT at each microbatch size, on one device. A child of scripts/gpu_report.py.

Every peer trains in this bare loop, with fp32 weights under bf16 autocast, fused AdamW and clipping. It has no Trainer
and reads no data, which favours the peers.
"""

import argparse
import gc
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # As in our runs; before torch loads.

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional

from benchmarks import peer_blocks
from benchmarks.gpu_report.timed_run import figures, now, report
from benchmarks.peer_blocks import SHAPES, Shape

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TIMED = 3


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Decoder(nn.Module):
    """MPT around a peer's blocks, with the loss compiled as torchtitan compiles it."""

    def __init__(self, shape: Shape, vocabulary: int, blocks: list[nn.Module]) -> None:
        super().__init__()
        with torch.device(DEVICE):
            self.words = nn.Parameter(0.02 * torch.randn(vocabulary, shape.width))
            self.places = nn.Parameter(0.02 * torch.randn(shape.length, shape.width))
            self.blocks, self.norm = nn.ModuleList(blocks), nn.LayerNorm(shape.width)
        self.loss = torch.compile(_cross_entropy, dynamic=False, disable=not ON_GPU)

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.words) + self.places
        x = x.bfloat16() if ON_GPU else x
        for block in self.blocks:
            x = block(x)
        return self.loss(functional.linear(self.norm(x), self.words), tokens.roll(-1, 1))


class Foundry(nn.Module):
    """llm-foundry's own model and loss."""

    def __init__(self, shape: Shape, vocabulary: int, layers: int, fp8: bool, checkpointed: bool) -> None:
        from llmfoundry.models.mpt import ComposerMPTCausalLM

        super().__init__()
        in_te = {"fc_type": "te", "ffn_config": {"ffn_type": "te_ln_mlp"}} if fp8 else {}
        self.model = ComposerMPTCausalLM(
            d_model=shape.width,
            n_heads=shape.heads,
            n_layers=layers,
            max_seq_len=shape.length,
            vocab_size=vocabulary,
            init_device="meta",
            attn_config={"attn_impl": "flash" if ON_GPU else "torch"},
            loss_fn="fused_crossentropy" if ON_GPU else "torch_crossentropy",
            **in_te,
        )
        # llm-foundry 0.22's own initialisation of `te_ln_mlp` raises a NameError.
        for name, parameter in self.model.to_empty(device=DEVICE).named_parameters():
            nn.init.normal_(parameter, mean=float(parameter.dim() == 1 and name.endswith("weight")), std=0.02)
        blocks = self.model.model.transformer.blocks
        if checkpointed:
            # The model reads attributes of its blocks, which the wrapper passes on.
            for index, block in enumerate(blocks):
                blocks[index] = peer_blocks.te_checkpointed(block) if fp8 else checkpoint_wrapper(block)

    def forward(self, tokens: Tensor) -> Tensor:
        batch = {"input_ids": tokens, "labels": tokens}
        return self.model.loss(self.model(batch), batch)


def build(
    options: argparse.Namespace, checkpointed: bool
) -> tuple[nn.Module, Callable[[], AbstractContextManager[Any]]]:
    """The model, and the context of its forward."""
    sizes = {"width": options.width, "ffn_width": 4 * options.width, "heads": options.heads, "kv_heads": options.heads}
    shape, layers = replace(SHAPES["mpt-3b"], length=options.length, **sizes), range(options.layers)
    if options.peer == "torchtitan":
        blocks = [peer_blocks.PlainBlock(shape, torch.float32, DEVICE) for _ in layers]
        blocks = [peer_blocks.as_torchtitan_builds(block, options.recipe, checkpointed, not ON_GPU) for block in blocks]
        return Decoder(shape, options.vocabulary, blocks), nullcontext
    fp8 = options.recipe != "bf16"
    context = peer_blocks.te_autocast(options.recipe) if fp8 else nullcontext
    if options.peer == "llm-foundry":
        return Foundry(shape, options.vocabulary, options.layers, fp8, checkpointed), context
    blocks = [peer_blocks.TEBlock(shape, torch.float32, DEVICE) for _ in layers]
    blocks = [peer_blocks.te_checkpointed(block) if checkpointed else block for block in blocks]
    return Decoder(shape, options.vocabulary, blocks), context


def measure(options: argparse.Namespace, microbatch: int, checkpointed: bool) -> dict[str, Any]:
    model, context = build(options, checkpointed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, betas=(0.9, 0.95), weight_decay=0, fused=True)
    count = max(options.batch // microbatch, 1)

    def step(microbatches: int) -> Tensor:
        for tokens in torch.randint(options.vocabulary, (microbatches, microbatch, options.length), device=DEVICE):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU), context():
                loss = model(tokens)
            (loss / microbatches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for _ in range(2):  # These compile, and meet the peak: a forward beside gradients and the optimizer's state.
        step(min(count, 2))
    ends = [now()]
    for _ in range(TIMED):
        loss = step(count)
        ends.append(now())
    return figures(ends, count * microbatch * options.length) | {"loss": loss.item()}


def forget_the_last_model() -> None:
    torch.compiler.reset()
    if te := sys.modules.get("transformer_engine.pytorch.quantization"):
        te.FP8GlobalStateManager.reset()
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("peer", choices=["te-by-hand", "torchtitan", "llm-foundry"])
    parser.add_argument("recipe")
    for name in ("width", "heads", "layers", "length", "vocabulary", "batch"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--microbatches", type=int, nargs="+", required=True)
    options = parser.parse_args()

    def fits(microbatch: int, checkpointed: bool) -> bool:
        try:
            found = measure(options, microbatch, checkpointed)
        except torch.OutOfMemoryError:
            found = {"status": "out of memory"}
        report(options.results, microbatch=microbatch, checkpointed=checkpointed, **found)
        forget_the_last_model()
        return found["status"] == "ok"

    sizes = sorted(options.microbatches)
    for microbatch in sizes:
        if not fits(microbatch, checkpointed=False):
            break
    fits(sizes[-1], checkpointed=True)


if __name__ == "__main__":
    main()
