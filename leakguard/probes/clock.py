"""Where the run is: steps, epochs, time per step, and which step made which autograd node."""

from __future__ import annotations

import bisect
import time
from collections import deque

from leakguard.probes import backward
from leakguard.torch_private import nodes_created

NEVER = 2**62
"""As a step."""
_STEPS_REMEMBERED = 2048
_LEAST_STEP_SECONDS = 0.008  # faster steps are paced as if they took this long, or they would hardly be sampled


class Clock:
    def __init__(self) -> None:
        self.step = 0
        """Batches of the main phase finished since the guard started."""
        self.epoch_began = 0
        self.epoch_length: int | None = None
        self.turns = self.retaining_turns = 0
        """The steps that had a backward pass, and those with one that left the graph, or part of it, in place."""
        self._passes, self._retaining_passes = backward.passes, backward.retaining_passes
        self.now = time.perf_counter()
        self.step_seconds = 0.0
        """Wall time per step, smoothed, without the guard's own pauses."""
        self.exact = False
        """Whether a step with nothing else to do is timed, and its nodes told from its neighbours'."""
        self._last, self._timed_step = self.now, 0
        self._epoch_ends: deque[int] = deque(maxlen=64)
        self._boundaries = deque([nodes_created()], maxlen=_STEPS_REMEMBERED)

    def tick(self) -> None:
        """Count a step. The time and the node numbers wait for `catch_up`, unless it is `exact`."""
        self.step += 1
        if backward.passes != self._passes:
            self.turns += 1
            self.retaining_turns += backward.retaining_passes != self._retaining_passes
            self._passes, self._retaining_passes = backward.passes, backward.retaining_passes
        if self.exact:
            self.catch_up()

    def catch_up(self) -> None:
        """Share the time and the nodes evenly among the steps since the last call."""
        if not (steps := self.step - self._timed_step):
            return
        self.now = now = time.perf_counter()
        kept = (0.5 if self._timed_step < 15 else 0.97) ** steps  # the first steps are slow, so they are soon forgotten
        self.step_seconds = kept * self.step_seconds + (1 - kept) * (now - self._last) / steps
        self._last, self._timed_step = now, self.step
        first = self._boundaries[-1]
        made = nodes_created() - first
        self._boundaries.extend([first + made * done // steps for done in range(1, steps + 1)])

    def steps_to_pay(self, seconds: float, share: float, least_step: float = _LEAST_STEP_SECONDS) -> float:
        """The steps over which work that takes `seconds` comes to `share` of the time."""
        return seconds / (share * max(self.step_seconds, least_step))

    def discount(self, seconds: float) -> None:
        self._last += seconds

    def end_epoch(self) -> None:
        if self.step > self.epoch_began:
            self._epoch_ends.append(self.step)
            self.epoch_began = self.step

    def epoch_ends(self, since: int, until: int) -> int:
        """How many epochs ended in that stretch with a step still to come in it; the latest few only."""
        return sum(since <= end < until for end in self._epoch_ends)

    def steps_left_in_epoch(self) -> int | None:
        return None if self.epoch_length is None else max(0, self.epoch_length - (self.step - self.epoch_began))

    @property
    def first_node_of_step(self) -> int:
        return self._boundaries[-1]

    def nodes_per_step(self, steps: int = 16) -> float:
        steps = min(steps, len(self._boundaries) - 1)
        return (self._boundaries[-1] - self._boundaries[-1 - steps]) / steps if steps else 0.0

    def step_of(self, node_number: int) -> int:
        """The step in which this thread made that node; an estimate for steps long past, or not `exact`."""
        boundaries = self._boundaries
        oldest = self._timed_step - len(boundaries) + 1
        if node_number >= boundaries[0]:
            return oldest + bisect.bisect_right(boundaries, node_number)
        rate = self.nodes_per_step(_STEPS_REMEMBERED) or 1.0
        return max(0, oldest - int((boundaries[0] - node_number - 1) / rate))
