"""A seeded property: whatever a block's signature, outputs, selector and mode, checkpointing changes no bit."""

from collections import namedtuple

import torch
from hypothesis import strategies as st

from composer_ext.core.transform import transform
from tests.awkward import net
from tests.tiny import Block, Tiny, algorithm, tokens

Pair = namedtuple("Pair", "hidden extra")
CALLS = {
    "positional": lambda block, x, extra: block(x, extra),
    "keyword": lambda block, x, extra: block(extra=extra, x=x),
    "mixed": lambda block, x, extra: block(x, None, 0.5, nested={"extra": [extra]}),
}
OUTPUTS = {
    "tensor": (lambda x, extra: x, lambda output, extra: (output, extra)),
    "tuple": (lambda x, extra: (x, None, extra), lambda output, extra: output[::2]),
    "twice": (lambda x, extra: [x, x], lambda output, extra: (output[0] * output[1].cos(), extra)),
    "dict": (lambda x, extra: {"x": x, "top": x.argmax(), "more": [extra * 2]}, lambda o, _: (o["x"], o["more"][0])),
    "named": (lambda x, extra: Pair(x, extra + 1), lambda output, extra: output),
}
SELECTORS = st.sampled_from(["all", 1, "first-2", "last-1", "middle-1", "range-1-3", [0, "last-1"]])
draws = st.fixed_dictionaries(
    {
        "call": st.sampled_from(list(CALLS)),
        "output": st.sampled_from(list(OUTPUTS)),
        "extra": st.sampled_from(["constant", "needs grad", "the input itself"]),
        "frozen": st.sampled_from([None, "embed", "blocks.1"]),
        "order": st.lists(st.integers(0, 2), min_size=1, max_size=4),
        "length": st.integers(1, 17),
        "checkpoint": st.fixed_dictionaries(
            {
                "targets": SELECTORS
                | st.dictionaries(st.sampled_from(["attn", "ffn", "norm_1"]), SELECTORS, min_size=1),
                "reentrant": st.booleans(),
                "keep": st.sampled_from(["nothing", "attention"]),
                "offload": st.booleans(),
            }
        ),
    }
)


def gradients(drawn, backend, recipe, **checkpoint):
    """Of three microbatches, added up. A parameter that got none is left out."""
    pack, unpack = OUTPUTS[drawn["output"]]

    class Drawn(Block):
        def forward(self, x, extra=None, scale=1.0, *, nested=None):
            extra = nested["extra"][0] if nested else extra
            return pack(super().forward(x + scale * extra) + extra.sin(), extra)

    def run_blocks(self, x):
        extra = {"constant": torch.ones_like(x), "needs grad": x.roll(1, 1), "the input itself": x}[drawn["extra"]]
        for index in drawn["order"]:
            x, extra = unpack(CALLS[drawn["call"]](self.blocks[index], x, extra), extra)
        return x + extra

    model = Tiny(block=Drawn, net=net(run_blocks))
    if drawn["frozen"]:
        model.model.get_submodule(drawn["frozen"]).requires_grad_(False)
    applied = transform(model, algorithm(backend, recipe, **checkpoint).options)
    for batch in tokens(6, drawn["length"]).split(2):
        applied.forward_backward(lambda batch=batch: model.loss(model(batch), batch))
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
