"""A peer for peers.py: MPT-125M in a bare PyTorch loop, with SDPA, compiled blocks and loss, and fused AdamW."""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, HEADS, VOCABULARY = 768, 12, 50368


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.ffn = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.attend(x).chunk(3, 2))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.ffn(x)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("steps", "batch", "length", "layers"):
        parser.add_argument(name, type=int)
    parser.add_argument("--checkpoint", action="store_true")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    with torch.device(device):
        words, places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(options.length, WIDTH)
        blocks, norm = nn.ModuleList(Block() for _ in range(options.layers)), nn.LayerNorm(WIDTH)
    for embedding in (words, places):
        nn.init.normal_(embedding.weight, std=0.02)
    parameters = list(nn.ModuleList([words, places, blocks, norm]).parameters())
    optimizer = torch.optim.AdamW(parameters, lr=6e-4, betas=(0.9, 0.95), weight_decay=0, fused=True)
    run_block = torch.compile(
        lambda block, x: checkpoint(block, x, use_reentrant=False) if options.checkpoint else block(x)
    )
    loss_of = torch.compile(cross_entropy)

    for step in range(1, options.steps + 1):
        tokens = torch.randint(VOCABULARY, (options.batch, options.length + 1), device=device)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            x = words(tokens[:, :-1]) + places.weight
            for block in blocks:
                x = run_block(block, x)
            loss = loss_of(functional.linear(norm(x), words.weight), tokens[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        print(f"[batch={step}/{options.steps}] loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
