"""The copy of the state that a background save writes."""

import torch

from composer_ext.train.saving.writing import Snapshots


def test_nothing_in_a_snapshot_changes_with_the_run_and_tied_weights_stay_tied():
    weight, history = torch.ones(4), [1]
    model = {"embedding": weight.detach(), "head": weight.detach(), "half": weight[:2]}
    copy = Snapshots().take({"state": {"model": model, "callbacks": {"history": history}}}, offloaded=False)["state"]
    weight.zero_()
    history.append(2)
    assert [tensor.tolist() for tensor in copy["model"].values()] == [[1] * 4, [1] * 4, [1] * 2]
    assert copy["model"]["embedding"].data_ptr() == copy["model"]["head"].data_ptr()
    assert copy["callbacks"] == {"history": [1]}


def test_the_next_snapshot_reuses_the_memory_and_keeps_tensors_of_one_shape_apart():
    snapshots = Snapshots()
    first = snapshots.take({"state": {"a": torch.ones(2), "b": torch.ones(2)}}, False)["state"]
    second = snapshots.take({"state": {name: torch.full((2,), float(ord(name))) for name in "abc"}}, False)["state"]
    assert [tensor[0] for tensor in second.values()] == [97, 98, 99]
    assert {tensor.data_ptr() for tensor in first.values()} < {tensor.data_ptr() for tensor in second.values()}


def test_what_came_from_the_gpu_is_not_copied_twice():
    weight, moment, step, other = torch.ones(4), torch.ones(4), torch.ones(()), torch.ones(4)
    state = {"model": {"w": weight}, "optimizers": {"moment": moment, "step": step}, "algorithms": [("A", other)]}
    copy = Snapshots().take({"state": state}, offloaded=True)["state"]
    step.zero_(), other.zero_()
    assert copy["model"]["w"] is weight and copy["optimizers"]["moment"] is moment
    assert copy["optimizers"]["step"] == 1 and copy["algorithms"][0][1].all()
