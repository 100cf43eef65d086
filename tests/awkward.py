"""Models and runs that are awkward to checkpoint. Each case takes an algorithm, and returns the trained weights."""

from dataclasses import dataclass

import torch
from composer import Callback
from torch import nn

from tests.tiny import Block, Net, Tiny, loader, train

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def net(run_blocks):
    return type("Net", (Net,), {"run_blocks": run_blocks})


@case
def tidy(algorithm):
    return train(algorithm)


@case
def no_input_needs_grad(algorithm):
    model = Tiny()
    model.model.embed.requires_grad_(False)
    return train(algorithm, model)


@case
def frozen_layers(algorithm):
    model = Tiny()
    for module in (model.model.embed, model.model.blocks[0], model.model.blocks[2].attn):
        module.requires_grad_(False)
    return train(algorithm, model)


class Frozen(Block):
    def train(self, mode=True):
        super().train(mode).attn.eval()
        return self


@case
def part_in_eval_mode(algorithm):
    return train(algorithm, Tiny(block=Frozen))


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(base.in_features, 4), nn.Linear(4, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


@case
def lora(algorithm):
    model = Tiny().requires_grad_(False)
    for block in model.model.blocks:
        block.attn.qkv = LoRA(block.attn.qkv)
    return train(algorithm, model)


@dataclass
class Output:
    hidden: torch.Tensor
    spare: torch.Tensor
    mask: torch.Tensor
    note: str = "text"


class Keywords(Block):
    """Reads `context` twice, and returns a tensor that nothing uses."""

    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.spare = nn.Linear(width, 16)

    def forward(self, *, hidden, context, mask, debug=False):
        hidden = super().forward(hidden + context.tanh()) * mask + 0.1 * context
        return {"result": Output(hidden, self.spare(hidden), mask), "count": 1}


@case
def keywords_and_nested_outputs(algorithm):
    def run_blocks(self, x):
        context, mask = x, torch.ones(x.shape[1], 1)
        for block in self.blocks:
            result = block(hidden=x, context=context, mask=mask, debug=True)["result"]
            x, mask = result.hidden, result.mask
        return x + context.sin()

    return train(algorithm, Tiny(block=Keywords, net=net(run_blocks)))


@case
def block_used_twice(algorithm):
    def run_blocks(self, x):
        for index in (0, 1, 0, 2, 1):
            x = self.blocks[index](x)
        return x

    return train(algorithm, Tiny(net=net(run_blocks)))


@case
def tied_weights(algorithm):
    model = Tiny()
    first, second, third = model.model.blocks
    third.ffn[0].weight = first.ffn[0].weight
    second.attn.out = first.attn.out
    second.norm_2 = second.norm_1 = first.norm_1
    return train(algorithm, model)


class TwoForwards(Tiny):
    def forward(self, batch):
        return super().forward(batch) + super().forward(batch.flip(1))


@case
def two_forwards_before_one_backward(algorithm):
    return train(algorithm, TwoForwards())


class ForwardInLoss(Tiny):
    """Composer opens its FP8 context anew for the loss, so the delayed scales move on between the two forwards."""

    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + super().loss(self.model(batch[:, 1:]), batch.flip(1))


@case
def second_forward_with_newer_scales(algorithm):
    return train(algorithm, ForwardInLoss())


class ExtraForward(Callback):
    def __init__(self, grad):
        self.grad = grad

    def batch_end(self, state, logger):
        with torch.set_grad_enabled(self.grad):
            state.model(state.batch)


@case
def forward_with_no_backward(algorithm):
    return train(algorithm, callbacks=ExtraForward(grad=True))


@case
def no_grad_forward_in_train_mode(algorithm):
    return train(algorithm, callbacks=ExtraForward(grad=False))


class OutOfMemory(Callback):
    """Runs out of memory once, in the second batch, and has Composer retry with half the microbatch."""

    def __init__(self, module):
        self.armed = False
        module.register_forward_pre_hook(self.fail)

    def init(self, state, logger):
        state.auto_microbatching = True

    def batch_start(self, state, logger):
        self.armed = state.timestamp.batch == 1

    def fail(self, module, args):
        if self.armed:
            self.armed = False
            raise RuntimeError("CUDA out of memory")

    def fit_end(self, state, logger):
        assert state.device_train_microbatch_size == 2  # Automatic microbatching began with all 4.


@case
def out_of_memory_retry(algorithm):
    model = Tiny()
    return train(algorithm, model, callbacks=OutOfMemory(model.model.blocks[1].ffn))


@case
def odd_token_count_and_last_short_batch(algorithm):
    return train(algorithm, train_dataloader=loader(samples=7, length=5), max_duration="2ep")


class Normed(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.batch_norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return self.batch_norm(super().forward(x).transpose(1, 2)).transpose(1, 2)


@case
def running_statistics(algorithm):
    return train(algorithm, Tiny(block=Normed))


def llama(**settings):
    from composer.models import HuggingFaceModel
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return HuggingFaceModel(LlamaForCausalLM(LlamaConfig(vocab_size=48, num_hidden_layers=3, **sizes, **settings)))


def train_hugging_face(algorithm, model):
    batches = [{"input_ids": batch, "labels": batch} for batch in loader()]
    return train(algorithm, model, train_dataloader=batches)


@case
def hugging_face_with_its_cache_on(algorithm):
    return train_hugging_face(algorithm, llama(use_cache=True, attention_dropout=0.1))


@case
def hugging_face_with_its_own_checkpointing(algorithm):
    model = llama()
    model.model.gradient_checkpointing_enable()
    return train_hugging_face(algorithm, model)
