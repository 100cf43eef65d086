"""What must hold of toggles and resumes, whatever the backend."""

import torch
from composer import Callback

from tests.tiny import Tiny, assert_identical, loader, train


def assert_resumes_exactly(make_algorithm, folder, model=Tiny, callbacks=tuple):
    """From each checkpoint of a run, every one of them saved right after an eval."""

    def run(**keywords):
        evaluating = {"eval_dataloader": loader(4, 7), "eval_interval": "2ba"}
        return train(make_algorithm(), model(), max_duration="6ba", callbacks=callbacks(), **evaluating, **keywords)

    unbroken = run(save_folder=str(folder), save_interval="2ba", save_filename="{batch}.pt")
    for batch in (2, 4):
        assert_identical(run(load_path=str(folder / f"{batch}.pt")), unbroken)


def saved_state(path):
    return torch.load(path, weights_only=False)["state"]


class InFP8(Callback):
    """For each training and eval forward, whether a layer's output differed from the plain product."""

    def __init__(self):
        self.train, self.eval = [], []

    def fit_start(self, state, logger):
        self.parameters = list(state.model.parameters())
        getattr(state.model, "module", state.model).model.blocks[0].ffn[0].register_forward_hook(self.compare)

    def compare(self, layer, args, output):
        with torch.no_grad():
            plain = torch.nn.functional.linear(args[0], layer.weight, layer.bias)
        self.latest = not torch.allclose(output, plain, atol=1e-5)

    def batch_end(self, state, logger):
        self.train.append(self.latest)
        assert all(new is old for new, old in zip(state.model.parameters(), self.parameters, strict=True))

    def eval_batch_end(self, state, logger):
        self.eval.append(self.latest)
