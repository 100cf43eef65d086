import re

import pytest

from composer_ext.cli.comparison.process import Measurement
from composer_ext.cli.comparison.report import cells, draw
from composer_ext.cli.comparison.results import Comparison, advise, rows_of
from composer_ext.cli.comparison.variants import variants, with_each_attention
from composer_ext.core.options import Options

RECIPES = [("te", "tensorwise"), ("torchao", "rowwise"), ("emulated", "tensorwise")]
VARIANTS = {variant.name: variant for variant in variants(Options(), RECIPES, on_gpu=True)}
OUT_OF_MEMORY = Measurement("out of memory", "CUDA out of memory.")


def ran(*seconds, loss=4.0):
    return Measurement("ok", "", [9, 8, loss, loss], list(seconds), 1000, 2e14, 2**30, 10**9, 8)


def rows(results):
    return rows_of([(VARIANTS[name], found) for name, found in results.items()], peak_tflops=1000)


def test_figures():
    baseline, fp8, emulated, lacking = rows(
        {
            "bf16+ckpt": ran(0.5, 0.5, 9, 0.5, 0.5),
            "te-tensorwise": ran(0.4, loss=4.25),
            "emulated-tensorwise": ran(0.1),
            "bf16": OUT_OF_MEMORY,
        }
    )
    assert (baseline.tokens_per_second, baseline.tflops, baseline.mfu, baseline.spread) == (2000, 400, 0.4, 0)
    assert cells(fp8) == ["te-tensorwise", "8", "2,500", "0.0%", "500", "50.0%", "1.00 GiB", "4.2500", "+0.2500"]
    assert cells(emulated)[2:] == ["-", "-", "-", "-", "-", "4.0000", "+0.0000"]
    assert cells(lacking)[2] == "out of memory"


@pytest.mark.parametrize(
    ("results", "best", "words"),
    [
        ({"bf16": ran(1), "te-tensorwise": ran(0.8), "torchao-rowwise": ran(0.9)}, "te-tensorwise", "pays here.*1.25×"),
        ({"bf16": ran(1), "bf16-compiled": ran(0.7), "torchao-rowwise": ran(0.8)}, "bf16-compiled", "FP8 loses here"),
        ({"bf16": ran(1), "te-tensorwise": ran(0.99)}, "bf16", "does not pay"),
        ({"bf16": ran(0.6, 1, 1.4), "te-tensorwise": ran(0.9)}, "bf16", "within the 40%"),
        ({"bf16": ran(1), "te-tensorwise": ran(0.5, loss=5)}, "bf16", "loses here: its loss"),
        (
            {"bf16": ran(1), "te-tensorwise": ran(0.5, loss=5), "torchao-rowwise": ran(0.8)},
            "torchao-rowwise",
            "te-tensorwise is passed over",
        ),
        ({"bf16": ran(1), "emulated-tensorwise": ran(0.1)}, "bf16", "No real FP8 ran"),
        ({"bf16": OUT_OF_MEMORY, "te-tensorwise": ran(1)}, "te-tensorwise", "Only FP8"),
        ({"bf16": OUT_OF_MEMORY}, None, "nothing to recommend"),
    ],
)
def test_advice(results, best, words):
    name, advice = advise(rows(results))
    assert name == best
    assert re.search(words, advice)
    assert best is None or advice.endswith(" ".join(VARIANTS[best].overrides))


@pytest.mark.parametrize(
    ("seconds", "has_budget", "best"),
    [(0.79, True, "te-tensorwise+ckpt"), (0.7, True, "te-tensorwise"), (0.79, False, "te-tensorwise")],
)
def test_noise_is_no_reason_to_remove_a_budget(seconds, has_budget, best):
    found = rows({"bf16+ckpt": ran(1), "te-tensorwise+ckpt": ran(0.8), "te-tensorwise": ran(seconds)})
    assert advise(found, has_budget)[0] == best


def test_a_faster_attention_does_not_pass_for_fp8s_gain():
    kernels = {"cuDNN": ["model.a=cudnn"], "torch SDPA": ["model.a=torch"]}
    (cudnn, sdpa), _ = with_each_attention(list(VARIANTS.values()), Options(), kernels)
    plain = [(VARIANTS["bf16+ckpt"], ran(1)), (VARIANTS["te-tensorwise+ckpt"], ran(1))]
    attentions = [(sdpa, ran(1)), (cudnn, ran(0.8))]
    best, advice = advise(rows_of([*plain, *attentions], None))
    assert (cudnn.backend, best) == ("te", "bf16+ckpt")
    assert "1.25×" in advice
    assert advice.endswith(" model.a=cudnn")
    assert advise(rows_of(attentions, None))[0] == "attention-cudnn"


def test_several_yamls_are_plotted_against_size_and_emulation_never_as_a_speed():
    def comparison(parameters, seconds):
        found = rows({"bf16+ckpt": ran(seconds), "emulated-tensorwise": ran(0.1), "bf16": OUT_OF_MEMORY})
        return Comparison("$a^$ [b].yaml", "GPU", 1, parameters, found, *advise(found), [])

    figure = draw([comparison(3 * 10**9, 2), comparison(10**9, 1)])
    figure.draw_without_rendering()
    (line,) = figure.subfigs[0].axes[0].lines
    assert line.get_xydata().tolist() == [[1000, 1000], [3000, 500]]
    losses, _, speeds = figure.subfigs[1].axes
    assert [line.get_label() for line in losses.lines] == ["bf16+ckpt", "emulated-tensorwise"]
    assert [label.get_text() for label in speeds.get_yticklabels()] == ["bf16+ckpt", "bf16"]
