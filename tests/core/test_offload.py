"""The order of offloading's copies, on stand-in streams that make a copy only when the compute stream waits for it."""

import weakref
from contextlib import contextmanager

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from composer_ext.core.options import Options
from composer_ext.core.recompute import offload
from composer_ext.core.recompute.stash import Stashed
from composer_ext.core.transform import transform
from tests.expect import raises, warns
from tests.tiny import QUICK_COMPILE, Tiny, algorithm, assert_identical, tokens


class Streams(TorchFunctionMode):
    """Stands for both streams. Until a copy has been waited for, its target holds a wrong value."""

    def __init__(self):
        super().__init__()
        self.log, self.queued, self.side_has_waited = [], [], False

    def wait_stream(self, other):
        if other is self:
            self.side_has_waited = True
            return
        self.log.append("wait")
        for target, source in self.queued:
            # The allocator would have given a freed tensor's memory to another.
            target, source = target(), source()
            assert target is not None and source is not None
            target.data.copy_(source)
        self.queued.clear()

    @contextmanager
    def stream(self, side):
        with self:
            yield

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func is torch.Tensor.copy_ and kwargs == {"non_blocking": True}
        assert self.side_has_waited
        self.side_has_waited = False
        self.log.append("copy")
        self.queued.append([weakref.ref(tensor) for tensor in args])
        return args[0].fill_(77)


@pytest.fixture
def streams(monkeypatch):
    compute = Streams()
    side = type("Side", (), {"wait_stream": staticmethod(compute.wait_stream)})()
    monkeypatch.setattr(torch.cpu, "current_stream", lambda device: compute)
    monkeypatch.setattr(torch.cpu, "stream", compute.stream)
    monkeypatch.setattr(offload, "_side_stream", lambda device: side)
    return compute


def transformed(model, compile=False, **checkpoint):
    transform(model, algorithm("none", compile=compile, **checkpoint).options)
    return model


def gradients(model, batch):
    torch.manual_seed(1)
    model.loss(model(batch), batch).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def test_copies_run_beside_the_next_block_and_are_prefetched_in_backward(streams):
    model = transformed(Tiny(depth=3), offload=True)
    for index, block in enumerate(model.model.blocks):
        block.norm_1.register_forward_pre_hook(lambda *_, index=index: streams.log.append(index))
    gradients(model, tokens(2))
    forward = [0, "copy", 1, "wait", "copy", 2, "wait"]
    backward = ["copy", 2, "wait", "copy", 1, "wait", 0]
    assert streams.log == forward + backward


@pytest.mark.parametrize(
    "settings",
    [{"keep": "matmuls"}, {"reentrant": True}, {"targets": {"attn": "all", "ffn": "all"}}, {"compile": QUICK_COMPILE}],
    ids=str,
)
def test_no_tensor_is_used_or_freed_while_it_is_being_copied(streams, settings):
    offloaded, plain = (transformed(Tiny(dropout=0), offload=on, **settings) for on in (True, False))
    for _ in range(2):
        assert_identical(gradients(offloaded, tokens(2)), gradients(plain, tokens(2)))
    assert streams.log.count("copy") >= 8
    assert not streams.queued


def test_a_selector_frees_the_inputs_of_its_blocks_but_the_last():
    model, inputs = transformed(Tiny(depth=4), offload="first-3"), []
    for block in model.model.blocks:
        block.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
    loss = model.loss(model(tokens(2)), tokens(2))
    assert [storage.expired() for storage in inputs] == [True, True, False, False]
    loss.backward()
    with warns("offload-unused"):
        transformed(Tiny(), targets="first-1", offload="last-1")


def test_what_meant_true_or_false_still_does():
    given = [1, 0, "yes", "off", "all", "none", [0], 2, "First-2"]
    read = [Options(checkpoint={"offload": value}).updated({}).checkpoint.offload for value in given]
    assert read == [True, False, True, False, True, False, [0], [2], "first-2"]


def after_a_trip(tensor, meanwhile=lambda: None):
    offloader = offload.Offloader()
    with offloader.forward():
        stashed = Stashed(tensor, offloader.group)
    with offloader.forward():
        meanwhile()
    return stashed.get()


def test_a_tensor_comes_back_with_its_strides():
    tensor = torch.randn(6, 8)[1:, ::2].T.expand(3, 4, 5)
    back = after_a_trip(tensor)
    assert torch.equal(back, tensor) and back.stride() == tensor.stride()
    assert back.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()


def test_a_weight_that_is_freed_until_backward_stays_with_its_owner():
    weight, offloader = torch.ones(4), offload.Offloader()
    with offloader.forward():
        stashed = Stashed(weight, offloader.group)
    weight.untyped_storage().resize_(0)
    with offloader.forward():
        pass
    weight.untyped_storage().resize_(weight.nbytes)
    weight.data.fill_(2)
    assert stashed.get().tolist() == [2] * 4


def test_a_write_that_races_with_the_copy_is_refused():
    tensor = torch.randn(4)
    with raises("input-changed-in-place"):
        after_a_trip(tensor, tensor.zero_)


@pytest.mark.gpu
def test_on_a_gpu_offloading_is_exact_frees_memory_and_copies_on_a_stream_of_its_own():
    batch, results, peaks = tokens(16, 1024).cuda(), [], []
    for on in (False, True):
        model = transformed(Tiny(width=256, depth=16, dropout=0).cuda(), offload=on)
        torch.cuda.reset_peak_memory_stats()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), torch.profiler.profile() as profiler:
            results.append({name: gradient.cpu() for name, gradient in gradients(model, batch).items()})
            torch.cuda.synchronize()
        peaks.append(torch.cuda.max_memory_allocated())
    torch.testing.assert_close(*results)
    assert peaks[0] - peaks[1] >= 12 * 16 * 1024 * 256 * 4
    on_device = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    copies = {event.device_resource_id for event in on_device if "Pinned" in event.name}
    kernels = {event.device_resource_id for event in on_device if "gemm" in event.name.lower()}
    assert copies and kernels and not copies & kernels
