"""docs/failures.md, made from reports.toml and the tests that it names. Run this module to write the page."""

import tomllib
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from composer_ext.core.transform import transform
from tests.tiny import Tiny, algorithm, tokens

TESTS = Path(__file__).parents[1]
PAGE = TESTS.parent / "docs/failures.md"
REPORTS = tomllib.loads(Path(__file__).with_name("reports.toml").read_text(encoding="utf-8"))["report"]
COUNTS = Counter(report["outcome"] for report in REPORTS)

INTRODUCTION = f"""# Known failures

{len(REPORTS)} public reports of FP8 training going wrong, and what becomes of each here.
{COUNTS["detected"]} are detected by [the checker](checker.md),
{COUNTS["prevented"]} are prevented by the design of `fp8_ckpt`, and {COUNTS["out of reach"]} is out of reach.

No report was reproduced on a GPU. Rules on versions and GPUs are tested on described machines, install faults with
real broken packages, and the rest on a CPU, with Transformer Engine's (TE's) own Python over stand-in kernels.
`python -m tests.environment.test_reports` writes this page, and a test fails if it names a test that does not exist.

| | Report | Outcome | How | Tests |
|---|---|---|---|---|
"""


def page():
    def link(test):
        file, name = test.split("::")
        return f"[{name}](../tests/{file})"

    rows = [
        [number, f"[{it['title']}]({it['url']})", it["outcome"], it["how"], ", ".join(map(link, it["tests"]))]
        for number, it in enumerate(REPORTS, start=1)
    ]
    return INTRODUCTION + "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def test_every_test_that_the_page_names_exists():
    for test in (test for report in REPORTS for test in report["tests"]):
        file, name = test.partition("[")[0].split("::")
        assert f"def {name}(" in (TESTS / file).read_text(encoding="utf-8"), test


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page()
    assert (len(REPORTS), COUNTS["detected"] + COUNTS["prevented"] >= 37) == (41, True)


def test_a_single_row_reaches_torchaos_matmuls_as_16():
    """Emulation takes any shape, so the shapes that CUDA would refuse are looked at here."""
    contractions = []

    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.mm.default and type(args[0]).__name__.startswith("Float8"):
                contractions.append(args[0].shape[1])
            return function(*args, **kwargs or {})

    model, batch = Tiny(depth=1), tokens(1, 1)
    applied = transform(model, algorithm(targets="none").options)
    with Matmuls():
        applied.forward_backward(lambda: model.loss(model(batch), batch))
    assert len(contractions) == 4 * 3
    assert all(size % 16 == 0 for size in contractions)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
