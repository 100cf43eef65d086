"""Hold a run in FP8 against one without it, by how far training moved each weight."""

from tests.tiny import Tiny, algorithm, loader, train

# On a CPU, in torchao's emulation and on the TE harness, with and without bf16, a tensor's error is 0.035 to 0.135.
# The least shows that FP8 ran at all.
LEAST, MOST = 0.01, 0.2


def updates(backend, recipe="tensorwise", compile=False, **keywords):
    """No dropout, whose masks depend on the kernels. 2 x 13 tokens, so that padding is needed."""
    model = Tiny(width=128, dropout=0)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    after = train(algorithm(backend, recipe, compile=compile), model, train_dataloader=loader(length=13), **keywords)
    return {name: after[name].cpu() - before[name] for name in before}


def assert_moves_alike(actual, expected):
    errors = {name: float((actual[name] - update).norm() / update.norm()) for name, update in expected.items()}
    assert all(error < MOST for error in errors.values()), errors
    assert max(errors.values()) > LEAST, errors
