"""Play a timeline through a model of FSDP2: what it allocates at each mark, and what communication it can't hide."""

from collections.abc import Mapping
from typing import NamedTuple

from composer_ext.compat.fsdp_memory import HOLDS_INPUT_OF_REDUCE_HOOK, KEEPS_LAST_GRADIENT
from composer_ext.planner.timeline import BUFFERS, GATHERED, GRADIENTS, KINDS, LOSS, ROOT, TRACED, Mark, Timeline, Work
from composer_ext.planner.units import Unit, Weights
from composer_ext.planner.workload import Workload


class Phase(NamedTuple):
    """Which of a step's microbatches this is."""

    first: bool
    last: bool


def phases(microbatches: int) -> dict[Phase, int]:
    """How many microbatches of each kind a step has, in order."""
    if microbatches == 1:
        return {Phase(True, True): 1}
    counts = {Phase(True, False): 1, Phase(False, False): microbatches - 2, Phase(False, True): 1}
    return {phase: count for phase, count in counts.items() if count}


class Replay:
    def __init__(self, job: Workload, weights: Weights, units: Mapping[str, Unit], phase: Phase) -> None:
        self._job, self._weights, self._units, self.phase = job, weights, units, phase
        self.live = dict.fromkeys(KINDS, 0)
        self.total = self.peak = 0
        self.at_peak = dict(self.live)
        self.exposed = 0.0
        self.carried = 0
        """The last microbatch's outputs, which go when this one's forward ends."""
        self.before: dict[str, Unit | None] = {}
        """For each unit, the one whose forward ended just before its own. Its backward prefetches that."""
        self.last_ended: Unit | None = None
        self.gathered: set[str] = set()
        self.paid_for: Unit | None = None
        """A unit whose next gather takes no time here, because another replay accounts for it."""
        self._prefetched: set[str] = set()
        self._in_backward: dict[str, Unit] = {}
        self._buffers = {"gather": 0, "scatter": 0, "all_reduce": 0}
        # Since a unit last had to wait: seconds of computing, and of communication that runs beside it.
        self._computed = self._in_flight = self._scattering = self._since_scatter = 0.0

    @property
    def reduces(self) -> bool:
        return self.phase.last or not self._holds

    def run(self, timeline: Timeline) -> None:
        for item in timeline:
            if isinstance(item, Work):
                self._work(item)
            elif item.event == "gradient":
                # A whole gradient that is already there takes the new one in place.
                if self.phase.first or (self._job.sharding and (not self._holds or self._widens)):
                    self.add(GRADIENTS, self._weights.gradient(item.name))
            else:
                self._mark(item)

    def add(self, kind: str, size: int) -> None:
        self.live[kind] += size
        self.total += size
        if self.total > self.peak:
            self.peak, self.at_peak = self.total, dict(self.live)

    def briefly(self, kind: str, size: int) -> None:
        self.add(kind, size)
        self.add(kind, -size)

    def hold(self, buffer: str, size: int) -> None:
        """FSDP frees its last buffer of each kind only when it needs the next."""
        self.add(BUFFERS, size - self._buffers[buffer])
        self._buffers[buffer] = size

    def wait(self, seconds: float = 0.0) -> None:
        """Wait for what is in flight, and for a further collective that started with it."""
        hidden = self._computed if self._job.hardware.cuda else 0  # gloo's collectives block.
        self.exposed += max(0, self._in_flight + seconds - hidden)
        self._computed, self._in_flight, self._scattering = 0.0, self._scattering, 0.0

    def prefetch(self, unit: Unit | None) -> None:
        if unit and unit.reshards and unit.name not in self.gathered | self._prefetched:
            self._in_flight += self._start_gather(unit)

    def scattering(self, unit: Unit) -> None:
        self.hold("scatter", unit.reduced)
        self._scattering += unit.scatter_seconds
        self._since_scatter = 0.0

    def _work(self, work: Work) -> None:
        if (total := self.total + sum(work.peak)) > self.peak:
            self.peak = total
            self.at_peak = self.live | {kind: self.live[kind] + n for kind, n in zip(TRACED, work.peak, strict=True)}
        for kind, size in zip(TRACED, work.net, strict=True):
            self.live[kind] += size
        self.total += sum(work.net)
        self._computed += work.seconds
        self._since_scatter += work.seconds

    def _mark(self, mark: Mark) -> None:
        if mark == ("backward_end", ROOT):  # Units whose inputs need no gradient end here too.
            for name in [name for name in self._in_backward if name != ROOT]:
                self._backward_end(self._units[name])
            self.wait()
            self._computed = self._since_scatter  # All that is left to hide the first block's scatter.
            self.wait()
        unit = self._units.get(mark.name)
        # A recompute runs a unit's forward within its backward, and FSDP takes no notice.
        if unit and (mark.event == "backward_end" or unit.name not in self._in_backward):
            getattr(self, f"_{mark.event}")(unit)
        if mark == ("forward_end", ROOT):
            self.hold("gather", 0)
            self.add(LOSS, -self.carried)
        elif mark == ("backward_end", ROOT):
            self.exposed += self._scattering
            self._scattering = 0.0
            self.hold("scatter", 0)
            self.hold("all_reduce", 0)

    def _forward_start(self, unit: Unit) -> None:
        if unit.name not in self.gathered:
            self._finish_gather(unit, forward=True)

    def _forward_end(self, unit: Unit) -> None:
        self.before.setdefault(unit.name, self.last_ended)
        self.last_ended = unit
        if unit.reshards:
            self._release(unit)

    def _backward_start(self, unit: Unit) -> None:
        self._in_backward[unit.name] = unit
        if unit.name in self.gathered:
            self.wait()
        else:
            self._finish_gather(unit, forward=False)
        self.prefetch(self.before.get(unit.name))

    def _backward_end(self, unit: Unit) -> None:
        self._in_backward.pop(unit.name, None)
        self._release(unit)
        whole = unit.gradients
        if self._holds and self._widens:  # The microbatch's gradients join a sum that is kept in the wider dtype.
            whole = unit.reduced
            self.add(GRADIENTS, (whole if self.phase.first else 0) - unit.gradients)
        if not (self.reduces and unit.reduced):
            return
        self.hold("scatter", 0)
        self.scattering(unit)
        last = whole * unit.last_gradient // unit.gradients if KEEPS_LAST_GRADIENT else 0
        self.add(GRADIENTS, last - whole)
        share = unit.reduced // self._job.shards
        self.briefly(BUFFERS, share + (0 if self._job.hardware.cuda else unit.reduced))  # gloo reduces a copy.
        self.briefly(BUFFERS, share + (unit.sharded_gradients if unit.sharded_gradients != share else 0))
        is_first_sum = self.phase.first or self._holds
        self.add(GRADIENTS, (unit.sharded_gradients if is_first_sum else 0) - last)
        # The reduced shard outlives its unit. That costs nothing where it has become the gradient itself.
        if self._all_reduces and not (is_first_sum and unit.sharded_gradients == share):
            self.hold("all_reduce", self._buffers["all_reduce"] + share)

    def _start_gather(self, unit: Unit) -> float:
        self._prefetched.add(unit.name)
        self.add(BUFFERS, unit.gathered)
        # On a GPU the shard is cast first. gloo receives into a buffer of its own.
        self.briefly(BUFFERS, unit.gathered // self._job.shards if self._job.hardware.cuda else unit.gathered)
        paid_for, self.paid_for = self.paid_for, None
        return 0.0 if unit == paid_for else unit.gather_seconds

    def _finish_gather(self, unit: Unit, forward: bool) -> None:
        if unit.name in self._prefetched:
            self.wait()
        else:
            if not forward:
                self.wait()  # Nothing started it early, so nothing hides it.
            self.wait(self._start_gather(unit))
        self.exposed += self._job.hardware.link_latency  # Launching and unpacking it, which nothing hides.
        self._prefetched.remove(unit.name)
        self.gathered.add(unit.name)
        if forward:
            self.hold("gather", 0)
        self.add(GATHERED, unit.gathered)
        self.add(BUFFERS, -unit.gathered)
        if forward:
            self.hold("gather", unit.gathered)

    def _release(self, unit: Unit) -> None:
        if unit.name in self.gathered:
            self.gathered.remove(unit.name)
            self.add(GATHERED, -unit.gathered)

    @property
    def _holds(self) -> bool:
        return self._job.sharding is not None and self._job.sharding.holds_gradients

    @property
    def _all_reduces(self) -> bool:
        """Replicas average their shards. On gloo a hook of ours does, and runs without replicas too."""
        if not self._job.hardware.cuda:
            return HOLDS_INPUT_OF_REDUCE_HOOK
        return self._job.sharding is not None and self._job.sharding.replicas > 1

    @property
    def _widens(self) -> bool:
        return self._job.sharding is not None and self._job.sharding.reduce_dtype != self._job.sharding.gather_dtype
