"""A simulation of the thread pool, which replays one thread's times for a job's tasks on many threads."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

# For each doubling of the threads. A job's start and its end each pass some cache lines between cores.
BARRIER_SECONDS = 0.5e-6
_TAPER = 3  # as the pool has it


@dataclass(frozen=True)
class JobTime:
    """Seconds."""

    least: float  # if the work divided perfectly: that of its reading or of its arithmetic
    idle: float  # what uneven or too few tasks add
    barrier: float


def replay(tasks: Sequence[float], size: float, at_once: int, threads: int, bandwidth: float) -> JobTime:
    """`tasks` are seconds on a core that is alone, and together they read `size` bytes.

    Tasks that would read faster than `bandwidth` together all slow down alike.
    """
    work = sum(tasks)
    if not work:
        return JobTime(0, 0, 0)
    demand = size / work / bandwidth  # of one running task, as a share of the bandwidth
    # No thread waits while a task is left, so one fewer runs after each thread's end.
    ends = [0.0, *sorted(_ends(tasks, at_once, threads))]
    spans = ((later - earlier, threads - i) for i, (earlier, later) in enumerate(pairwise(ends)))
    seconds = sum(span * max(running * demand, 1) for span, running in spans)
    least = max(work / threads, size / bandwidth)
    return JobTime(least, seconds - least, BARRIER_SECONDS * math.log2(threads))


def _ends(tasks: Sequence[float], at_once: int, threads: int) -> list[float]:
    """When each thread runs out of tasks. It takes its own from the front, and others' from the back."""
    cuts = [-(-thread * len(tasks) // threads) for thread in range(threads + 1)]
    ranges = [deque(tasks[first:end]) for first, end in pairwise(cuts)]

    def take(left: deque[float], own: bool) -> float:
        count = min(max(len(left) // _TAPER, 1), at_once, len(left))
        return sum(left.popleft() if own else left.pop() for _ in range(count))

    free = sorted((take(left, True), thread) for thread, left in enumerate(ranges))
    while any(ranges):
        now, thread = free[0]
        left = ranges[thread] or next(filter(None, ranges[thread:] + ranges[:thread]))
        heapq.heapreplace(free, (now + take(left, left is ranges[thread]), thread))
    return [end for end, _ in free]
