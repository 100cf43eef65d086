"""The copy of the state that a background save writes."""

import torch

from composer_ext.train.saving.writing import snapshot


def test_nothing_in_a_snapshot_changes_with_the_run_and_tied_weights_stay_tied():
    weight, history = torch.ones(4), [1]
    model = {"embedding": weight.detach(), "head": weight.detach(), "half": weight[:2]}
    copy = snapshot({"state": {"model": model, "callbacks": {"history": history}}}, offloaded=False)["state"]
    weight.zero_()
    history.append(2)
    assert [tensor.tolist() for tensor in copy["model"].values()] == [[1] * 4, [1] * 4, [1] * 2]
    assert copy["model"]["embedding"].data_ptr() == copy["model"]["head"].data_ptr()
    assert copy["callbacks"] == {"history": [1]}


def test_what_came_from_the_gpu_is_not_copied_twice():
    weight, moment, step, other = torch.ones(4), torch.ones(4), torch.ones(()), torch.ones(4)
    state = {"model": {"w": weight}, "optimizers": {"moment": moment, "step": step}, "algorithms": [("A", other)]}
    copy = snapshot({"state": state}, offloaded=True)["state"]
    step.zero_(), other.zero_()
    assert copy["model"]["w"] is weight and copy["optimizers"]["moment"] is moment
    assert copy["optimizers"]["step"] == 1 and copy["algorithms"][0][1].all()
