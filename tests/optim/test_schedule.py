from types import SimpleNamespace

import pytest
import torch
from composer import Time, Timestamp

from composer_ext.optim.schedule import WarmupStableDecayScheduler
from tests.expect import raises


def factors(max_duration, **keywords):
    """Of a run with 20 batches of 100 tokens, in two epochs."""
    schedule, end = WarmupStableDecayScheduler(**keywords), Time.from_timestring(max_duration)
    moments = (Timestamp(batch=batch, token=100 * batch) for batch in range(21))
    return [schedule(SimpleNamespace(max_duration=end, dataloader_len=10, timestamp=now)) for now in moments]


@pytest.mark.parametrize(("ours", "theirs"), [("linear", "linear"), ("cosine", "cosine"), ("sqrt", "1-sqrt")])
def test_it_is_transformers_schedule(ours, theirs):
    from transformers import get_wsd_schedule

    optimizer = torch.optim.SGD([torch.zeros(1)])
    [expected] = get_wsd_schedule(optimizer, 4, 5, num_training_steps=20, decay_type=theirs).lr_lambdas
    found = factors("20ba", t_warmup="4ba", t_decay="5ba", decay_type=ours)
    assert found == pytest.approx([expected(step) for step in range(21)])


@pytest.mark.parametrize(("max_duration", "t_decay"), [("2ep", "4ba"), ("2000tok", "0.2dur"), ("20ba", "0.2dur")])
def test_any_unit_gives_the_same_schedule(max_duration, t_decay):
    found = factors(max_duration, t_warmup="2ba", t_decay=t_decay, alpha_f=0.2)
    assert found == pytest.approx([0, 0.5, *[1] * 15, 0.8, 0.6, 0.4, 0.2])


def test_either_end_may_be_left_out_or_overlap_the_other():
    assert factors("20ba", t_warmup="0ba", t_decay="0ba") == [1] * 21
    assert max(factors("20ba", t_warmup="20ba", t_decay="20ba")) == 0.5


def test_what_it_cannot_follow_is_refused():
    with raises("schedule-units", "5ba"):
        factors("2000tok", t_warmup="2ba", t_decay="5ba")
    with pytest.raises(ValueError, match="cosine"):
        factors("20ba", t_warmup="2ba", t_decay="5ba", decay_type="cosin")
