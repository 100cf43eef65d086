"""Whole runs with `cp_config`, against one process."""

import pytest
import torch
from composer import Callback

from composer_ext.errors import ComposerExtError
from composer_ext.parallel.layout import RankLayout
from composer_ext.train.split_batches import _require_same_rows
from tests.parallel.exactness import MODES, ours
from tests.parallel.jobs import TEXT, gap, on_ranks, settings, train
from tests.tiny import QUICK_COMPILE
from tests.train.data.chats import write_rows
from tests.train.models.small_hf import config_of

pytestmark = pytest.mark.slow

TWO = {"cp_config": {"context_parallel_degree": 2}}
# Five samples leave one of two groups a repeat, in a last batch of its own.
EVAL = {
    "eval_loader": {"name": "text", "dataset": {"local": "builtin", "split": "val", "epoch_size": 5}},
    "eval_interval": "1dur",
    "callbacks": {"speed_monitor": {"window_size": 1}},
    "loggers": ["inmemory"],
}
SPACES_END_DOCUMENTS = {"train_loader": TEXT | {"dataset": TEXT["dataset"] | {"eos_token_id": 32}}}
CLIPPING = {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.5}}
FIGURES = ("loss/train/total", "grad_norm", "metrics/train/LanguageCrossEntropy", "metrics/eval/LanguageCrossEntropy")


class Figures(Callback):
    def fit_end(self, state, logger):
        self.values = [float(value) for name in FIGURES for _, value in logger.destinations[0].data[name]]
        (speed,) = (callback for callback in state.callbacks if hasattr(callback, "history_flops"))
        counts = state.timestamp.batch, state.timestamp.sample, state.timestamp.token, state.eval_timestamp.sample
        self.counts = [*map(int, counts), speed.history_flops[-1]]


def logged(yaml):
    figures = Figures()
    return train(yaml | EVAL, [figures]), figures.values, figures.counts


def assert_same_run(actual, expected):
    assert not isinstance(actual, Exception), actual
    assert gap(actual[0], expected[0]) < 1e-5
    assert actual[1] == pytest.approx(expected[1], abs=1e-5)
    assert actual[2] == expected[2]


def llama(folder, **keys):
    config_of("llama", vocab_size=257, num_attention_heads=4, num_key_value_heads=1).save_pretrained(folder)
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(folder), "pretrained": False, **keys}
    return settings(model=model | {"init_device": "meta"}, **SPACES_END_DOCUMENTS)


def mixture_on_packed_examples(folder):
    """In each row, the targets are nearly all on one rank."""
    config_of("mixtral", vocab_size=257, num_local_experts=4).save_pretrained(folder)
    rows = [{"prompt": "abcdefghijk"[: 1 + 5 * (row % 3)], "response": "xyz"[row % 2 :]} for row in range(60)]
    loader = {
        "name": "finetuning",
        "dataset": {"local": str(write_rows(folder / "a.jsonl", rows)), "packing_ratio": "auto"},
    }
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(folder), "pretrained": False}
    return settings(model=model, train_loader=loader, fp8_ckpt={"fp8": {"backend": "none"}}, fsdp_config={})


def with_other_rows():
    rank = torch.distributed.get_rank()
    _require_same_rows({"input_ids": torch.tensor([rank])}, RankLayout(2, 1, rank, None, 2))


def test_two_ranks_match_one_process(tmp_path):
    runs = {
        "DDP, until so many tokens": settings(max_duration="300tok", scheduler={"name": "constant"}),
        "a budget, Adam-mini, weighed by samples": settings(
            fp8_ckpt={"fp8": {"backend": "none"}, "budget": "1GB"},
            fsdp_config={},
            optimizer={"name": "adam_mini", "lr": 0.01, "eps": 1e-3},
            accumulate_train_batch_on_tokens=False,
            device_train_microbatch_size=3,
        ),
        "FSDP, documents, LoRA": llama(tmp_path, peft_config={"r": 2}) | {"fsdp_config": {}},
        "a mixture, checkpointed": mixture_on_packed_examples(tmp_path / "mixture"),
    }
    found = on_ranks(2, {name: (logged, yaml | TWO) for name, yaml in runs.items()} | {"rows": (with_other_rows,)})
    for name, yaml in runs.items():
        assert_same_run(found[name], logged(yaml))
    assert isinstance(found["rows"], ComposerExtError) and found["rows"].id == "ranks-data-differ"


def test_two_by_two_matches_one_process_and_resumes_at_another_degree(tmp_path):
    attention = {"attn_type": "multiquery_attention", "attn_uses_sequence_id": True, "rope": True}
    yaml = settings(model={"n_heads": 4, "attn_config": attention}, algorithms=CLIPPING, **SPACES_END_DOCUMENTS)
    strategies = {"FULL_SHARD": {}, "HYBRID_SHARD": {"data_parallel_shard_degree": 2}}
    jobs = {
        name: (logged, yaml | TWO | {"fsdp_config": {"sharding_strategy": name, **keys}})
        for name, keys in strategies.items()
    }
    jobs["DDP"] = (logged, yaml | TWO | {"device_eval_batch_size": 3})
    saving = yaml | {"save_folder": str(tmp_path), "autoresume": True, "fsdp_config": {"state_dict_type": "sharded"}}
    jobs["at 2"] = saving | TWO | {"max_duration": "1ba"}
    jobs["at 4"] = saving | {"cp_config": {"context_parallel_degree": 4}, "max_duration": "2ba"}
    jobs["at 1"] = saving
    found, expected = on_ranks(4, jobs), logged(yaml)
    for name in (*strategies, "DDP"):
        assert_same_run(found[name], expected)
    assert gap(found["at 1"], expected[0]) < 1e-5


def test_checkpointing_changes_no_bit_in_fp8_and_blocks_compile():
    fp8, none = {"backend": "emulated"}, {"targets": "none"}
    jobs = {"none": ours(fp8, none), "kept": ours(fp8, {"keep": "attention", "offload": True})}
    jobs |= {mode: ours(fp8, {"reentrant": reentrant}) for mode, reentrant in MODES.items()}
    jobs |= {"plain": ours({"backend": "none"}, none), "compiled": ours({"backend": "none"}, {}, compile=QUICK_COMPILE)}
    jobs["gathered in FP8"] = ours(fp8 | {"all_gather": True}, {})
    jobs["kept"]["callbacks"] = {"fp8_monitor": {"interval": "1ba"}}
    found = on_ranks(2, {name: yaml | TWO for name, yaml in jobs.items()})
    assert [gap(found[name], found["none"]) for name in ("kept", *MODES)] == [0, 0, 0]
    assert gap(found["gathered in FP8"], found["none"]) < 0.01
    assert gap(found["compiled"], found["plain"]) < 1e-5 < gap(found["none"], found["plain"]) < 0.05
