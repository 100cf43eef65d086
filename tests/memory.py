"""Measure CPU memory exactly, from the allocator's own events."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def peak_bytes(function):
    """The most that `function()` holds at once, beyond what was allocated before it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), initial=0))
