"""Run by llm-foundry's interpreter: prints, as JSON, how far our models and optimizers are from theirs."""

import copy
import json

import torch
from llmfoundry.models.mpt import ComposerMPTCausalLM
from llmfoundry.optim import DecoupledLionW as TheirLion

from composer_ext.optim.elementwise import DecoupledLionW
from tests.foundry.model_cases import INITS, MODELS
from tests.train.models.small import SIZES, gradients, mpt, tokens, with_documents


def theirs_for(keys):
    keys = copy.deepcopy(SIZES | keys)
    # Their `dail` needs flash-attn's GPU kernels; unscaled, `hf` is the same rotation.
    keys["attn_config"] = keys.get("attn_config", {}) | {"attn_impl": "torch", "rope_impl": "hf"}
    return ComposerMPTCausalLM(**keys | {"loss_fn": "torch_crossentropy"})


def gap(ours, theirs):
    return (ours - theirs).abs().max().item()


def model_gaps(name, keys):
    ours, theirs = mpt(**keys), theirs_for(keys)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))  # so that biases and norms count
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    batch = with_documents(tokens())
    batch["labels"][0, 3:6] = -100
    if name == "padding":
        batch["attention_mask"] = torch.arange(24) < torch.tensor([[24], [17]])
        batch["labels"][1, 17:] = -100
    outputs = theirs(batch)
    loss, our_loss = theirs.loss(outputs, batch), ours(batch)["loss"]
    expected, actual = gradients(theirs, loss), gradients(ours, our_loss)
    logits = ours({key: value for key, value in batch.items() if key != "labels"})["logits"]
    return {
        "logits": gap(logits, outputs.logits),
        "loss": gap(our_loss, loss),
        "gradients": max(gap(actual[key], expected[key]) for key in expected),
        "order": list(actual) == list(expected),
        "flops": ours.flops_per_batch(batch) / theirs.flops_per_batch(batch),
    }


def init_gap(init_config):
    """The largest difference in any tensor's quartiles and tails, over its spread."""
    keys = {"d_model": 192, "max_seq_len": 256, "vocab_size": 256, "init_config": init_config}
    ours, theirs = mpt(**keys).state_dict(), theirs_for(keys).state_dict()
    levels = torch.tensor([0.01, 0.25, 0.75, 0.99])
    return max(
        gap(ours[key].quantile(levels), value.quantile(levels)) / (value.std().item() or 1e-6)
        for key, value in theirs.items()
        if value.ndim == 2 or not value.std()
    )


def lion_gap():
    start, steps = torch.randn(50), torch.randn(6, 50)
    results = []
    for kind in (DecoupledLionW, TheirLion):
        weight = torch.nn.Parameter(start.clone())
        optimizer = kind([weight], lr=0.01, betas=(0.8, 0.9), weight_decay=5e-4)
        for weight.grad in steps:
            optimizer.param_groups[0]["lr"] *= 0.8
            optimizer.step()
        results.append(weight.detach())
    return gap(*results)


if __name__ == "__main__":
    torch.manual_seed(0)
    report = {
        "models": {name: model_gaps(name, keys) for name, keys in MODELS.items()},
        "inits": {name: init_gap(keys) for name, keys in INITS.items()},
        "lion": lion_gap(),
    }
    print(json.dumps(report))
