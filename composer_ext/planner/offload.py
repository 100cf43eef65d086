"""`checkpoint.offload` applied to a timeline. Fake tensors have no host to go to, so it is never traced."""

from collections.abc import Sequence
from itertools import pairwise

from composer_ext.planner.hardware import Hardware
from composer_ext.planner.timeline import Mark, Timeline, Work, between, net, seconds

# Copies share PCIe and memory bandwidth with other work. We assume that this share of their time is never hidden.
_NEVER_HIDDEN = 0.1


def kept_by(timeline: Timeline, block: str) -> tuple[int, ...]:
    """What a checkpointed block keeps, by kind. Its output stands for its input, which has the same size."""
    return net(between(timeline, Mark("forward_start", block), Mark("forward_end", block)))


def with_offload(timeline: Timeline, blocks: Sequence[str], hardware: Hardware) -> tuple[Timeline, int]:
    """The timeline, and the bytes on the host. Each block's tensors move while the next of `blocks` runs."""
    marks = {item for item in timeline if isinstance(item, Mark)}
    kept = {block: kept_by(timeline, block) for block in blocks if Mark("backward_start", block) in marks}
    copies: dict[Work | Mark, Work] = {}
    for earlier, later in pairwise(kept):
        copies |= _copies(timeline, later, kept[earlier], hardware)
    return _inserted(timeline, copies), sum(sum(kept[block]) for block in [*kept][:-1])


def offloaded_alone(timeline: Timeline, block: str, hardware: Hardware) -> Timeline:
    """One block's timeline, as the solver prices it. The room for a neighbour's tensors is added to every stage."""
    return _inserted(timeline, _copies(timeline, block, kept_by(timeline, block), hardware))


def _copies(timeline: Timeline, beside: str, kept: tuple[int, ...], hardware: Hardware) -> dict[Work | Mark, Work]:
    """The way out and the way back, each by the mark that it follows."""
    end, back = Mark("forward_end", beside), Mark("backward_start", beside)
    copying = sum(kept) / hardware.host_rate
    forward = between(timeline, Mark("forward_start", beside), end)
    backward = between(timeline, back, Mark("backward_end", beside))
    out, home = (max(copying - seconds(stretch), _NEVER_HIDDEN * copying) for stretch in (forward, backward))
    return {
        end: Work((0,) * len(kept), tuple(-size for size in kept), out, 0, waiting=out),
        back: Work(kept, kept, home, 0, waiting=home),
    }


def _inserted(timeline: Timeline, copies: dict[Work | Mark, Work]) -> Timeline:
    return [each for item in timeline for each in ([item, copies[item]] if item in copies else [item])]
