"""Small models and a training loop for the optimizer's tests."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 37
# Optimizer state as releases stored it. Never write these files again.
KEPT = Path(__file__).with_name("kept")


class Attention(nn.Module):
    def __init__(self, n_heads, kv_heads, head_dim, fused):
        super().__init__()
        self.n_heads, self.head_dim, self.fused = n_heads, head_dim, fused
        width = n_heads * head_dim
        self.widths = [width, kv_heads * head_dim, kv_heads * head_dim]
        if fused:
            self.Wqkv = nn.Linear(width, sum(self.widths), bias=False)
        else:
            self.Wq, self.Wk, self.Wv = (nn.Linear(width, rows, bias=False) for rows in self.widths)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x):
        qkv = self.Wqkv(x).split(self.widths, -1) if self.fused else (self.Wq(x), self.Wk(x), self.Wv(x))
        heads = [part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in qkv]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, n_heads, kv_heads, head_dim, fused):
        super().__init__()
        width = n_heads * head_dim
        self.norm, self.attn = nn.LayerNorm(width), Attention(n_heads, kv_heads, head_dim, fused)
        # Two rows, so that the third of three ranks holds none.
        self.ffn = nn.Sequential(nn.Linear(width, 2), nn.GELU(), nn.Linear(2, width))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.ffn(x)


class Decoder(nn.Module):
    def __init__(self, n_heads=3, kv_heads=1, head_dim=4, fused=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, n_heads * head_dim)
        self.blocks = nn.Sequential(*(Block(n_heads, kv_heads, head_dim, fused) for _ in range(2)))
        self.head = nn.Linear(n_heads * head_dim, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens))) / 4


class Stacked(nn.Module):
    """Three experts, so that two ranks hold unequal shares."""

    def __init__(self, width, transposed):
        super().__init__()
        self.transposed = transposed
        up, down = torch.randn(3, 5, width) / 4, torch.randn(3, width, 5) / 4
        self.up, self.down = (nn.Parameter(it.mT.contiguous() if transposed else it) for it in (up, down))

    def forward(self, x):
        up, down = (it if self.transposed else it.mT for it in (self.up, self.down))
        return torch.stack([(x @ up[index]).tanh() @ down[index] for index in range(3)], -1)


class Listed(nn.ModuleList):
    """The same experts as linear layers."""

    def __init__(self, width):
        stacked = Stacked(width, transposed=False)
        with torch.random.fork_rng():
            layers = [(nn.Linear(width, 5, bias=False), nn.Tanh(), nn.Linear(5, width, bias=False)) for _ in range(3)]
        super().__init__(nn.Sequential(*expert) for expert in layers)
        for expert, up, down in zip(self, stacked.up.data, stacked.down.data, strict=True):
            expert[0].weight.data, expert[2].weight.data = up.clone(), down.clone()

    def forward(self, x):
        return torch.stack([expert(x) for expert in self], -1)


class Router(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, width) / 4)

    def forward(self, x):
        return functional.linear(x, self.weight).softmax(-1)


class Mixture(nn.Module):
    def __init__(self, width, form):
        super().__init__()
        self.router = Router(width)
        self.experts = Listed(width) if form == "listed" else Stacked(width, form == "transposed")

    def forward(self, x):
        return (self.experts(x) * self.router(x).unsqueeze(-2)).sum(-1)


def with_experts(form):
    """One function in three forms: `listed`, `stacked` and `transposed`."""
    model = Decoder()
    for block in model.blocks:
        block.ffn = Mixture(12, form)
    return model


def logits(model):
    return model(torch.arange(VOCABULARY)[None]).detach()


def hugging_face(kind, **settings):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    config = transformers.AutoConfig.for_model(kind, **sizes | {"pad_token_id": None} | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()  # No dropout.


def backward(model, step):
    tokens = torch.randint(VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(step))
    output = model(tokens[:, :-1])
    loss = functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1).float(), tokens[:, 1:].flatten())
    loss.backward()
    return loss


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()


def distance(weights, others):
    assert weights.keys() == others.keys()
    return max((weights[name] - others[name]).abs().max().item() for name in weights)
