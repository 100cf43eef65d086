"""What a trace gives: one microbatch as stretches of work between marks. No sharding has been applied to it."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

ROOT = ""
"""The name of the whole model, and of the FSDP unit that holds what no other does."""

TRACED = ACTIVATIONS, COPIES, LOSS = "activations", "weight copies (16-bit, FP8)", "logits and loss"
WEIGHTS, GRADIENTS, STATE, STEP = "parameters", "gradients", "optimizer state", "optimizer step"
GATHERED, BUFFERS = "gathered weights", "gather and scatter buffers"
# Each kind of memory as it is printed, and as `--json` names it.
KINDS = {
    WEIGHTS: "parameters",
    GRADIENTS: "gradients",
    STATE: "optimizer_state",
    STEP: "optimizer_step",
    COPIES: "weight_copies",
    ACTIVATIONS: "activations",
    LOSS: "loss",
    GATHERED: "gathered_weights",
    BUFFERS: "communication_buffers",
}

Event = Literal["forward_start", "forward_end", "backward_start", "backward_end", "gradient"]


class Work(NamedTuple):
    peak: tuple[int, ...]
    """The change in each of TRACED at the moment when their sum was highest."""
    net: tuple[int, ...]
    seconds: float
    flops: int
    waiting: float = 0.0
    """Those of its seconds in which it waits for other ranks' activations, or for the host."""


class Mark(NamedTuple):
    """Where FSDP would act on the module `name`, or where the parameter `name` gets its gradient."""

    event: Event
    name: str


Timeline = list[Work | Mark]


def seconds(timeline: Timeline) -> float:
    return sum(item.seconds for item in timeline if isinstance(item, Work))


def waiting(timeline: Timeline) -> float:
    return sum(item.waiting for item in timeline if isinstance(item, Work))


def flops(timeline: Timeline) -> int:
    return sum(item.flops for item in timeline if isinstance(item, Work))


def between(timeline: Timeline, start: Mark, stop: Mark) -> Timeline:
    """From `start` to `stop`, with both. Empty when `start` never came, as in a frozen block's backward."""
    if start not in timeline:
        return []
    rest = timeline[timeline.index(start) :]
    return rest[: rest.index(stop) + 1] if stop in rest else rest


def stretches(timeline: Timeline, blocks: Sequence[str]) -> list[tuple[Timeline, Timeline]]:
    """The forward and the backward of what comes before the blocks, of each block, and of what follows them."""
    places = {item: index for index, item in reversed([*enumerate(timeline)]) if isinstance(item, Mark)}
    end, turn = places[Mark("backward_end", ROOT)], places[Mark("backward_start", ROOT)]
    forward = [0, *(places[Mark("forward_start", name)] for name in blocks)]
    forward += [places[Mark("forward_end", blocks[-1])] + 1, turn]
    backward = [turn, *(places.get(Mark("backward_start", name), end) for name in reversed(blocks))]
    backward += [places.get(Mark("backward_end", blocks[0]), end - 1) + 1, len(timeline)]
    forwards, backwards = ([timeline[start:stop] for start, stop in pairwise(cuts)] for cuts in (forward, backward))
    return [*zip(forwards, reversed(backwards), strict=True)]


def net(timeline: Timeline) -> tuple[int, ...]:
    """The change in each of TRACED."""
    return tuple(sum(item.net[kind] for item in timeline if isinstance(item, Work)) for kind in range(len(TRACED)))


def with_blocks(plain: Timeline, blocks: Mapping[str, tuple[str, Timeline, Timeline]]) -> Timeline:
    """`plain` with each block replaced by the forward and backward of an equal one, which come after its name."""
    head, *old, tail = stretches(plain, [*blocks])
    forward, backward = [head[0]], [head[1]]
    for (name, (source, *own)), (old_forward, old_backward) in zip(blocks.items(), old, strict=True):
        renamed = [[_renamed(item, source, name) for item in stretch] for stretch in own]
        # Traced alone, a block may let go of a tensor only after its backward's last mark.
        rest = tuple(a - b for a, b in zip(net(old_forward + old_backward), net(own[0] + own[1]), strict=True))
        forward.append(renamed[0])
        backward.append([*renamed[1], Work((0,) * len(rest), rest, 0, 0)])
    return [item for stretch in (*forward, *tail, *reversed(backward)) for item in stretch]


def _renamed(item: Work | Mark, old: str, new: str) -> Work | Mark:
    return Mark(item.event, new + item.name.removeprefix(old)) if isinstance(item, Mark) else item


def short_name(name: str) -> str:
    """`model.transformer.blocks.3.attn` as `blocks.3.attn`."""
    return re.sub(r"^.*?(\w+\.\d+(\.|$))", r"\1", name)


def inside(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")
