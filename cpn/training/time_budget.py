"""Fitting the number of steps of a run to `max_minutes` while it trains.

`WarmupDecayLR` can change its length at any step, and records that in its arguments. A run with those arguments and the
final length therefore repeats the timed run exactly.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cpn.distributed.communicator import Communicator

#: The time for writing the final files and for the process to start and exit.
OVERHEAD_SECONDS = 2.5
#: The length is revised whenever the step count has grown by this fraction, and by at least this many steps.
_REVISION_FRACTION, _MIN_REVISION_STEPS = 0.03, 2
#: The speed is the median of this many intervals between revisions, which excludes a validation or a brief stall.
_TIMED_INTERVAL_COUNT = 5
#: A length that differs by less than this fraction from the current one is not adopted.
_LENGTH_TOLERANCE = 0.02


@dataclass
class LengthController:
    """Revises the length of a run from the measured speed of its steps. The clock of rank 0 decides."""

    communicator: Communicator
    #: The time of `clock` at which the last step should end.
    deadline: float
    max_steps: int
    #: The next step after which the clock is read. Initially the first one that follows compilation.
    next_step: int
    #: Called on all ranks with each new length.
    on_change: Callable[[int], None]
    clock: Callable[[], float] = time.time
    #: Pairs of a step count and the time at which it was reached.
    _timings: list[tuple[int, float]] = field(default_factory=list)
    _has_revised: bool = False

    def _estimate_total_steps(self) -> int | None:
        """Return the step count at the deadline, or None if there is time left and too few steps were timed."""
        step, now = self._timings[-1]
        if now >= self.deadline:
            return step
        if len(self._timings) <= _TIMED_INTERVAL_COUNT:
            return None
        intervals = itertools.pairwise(self._timings[-_TIMED_INTERVAL_COUNT - 1 :])
        step_seconds = statistics.median((end[1] - start[1]) / (end[0] - start[0]) for start, end in intervals)
        return step + int((self.deadline - now) / step_seconds)

    def revise_length(self, step: int, total_steps: int) -> int:
        """Return the length of the run after `step` steps. This is a collective operation."""
        if not self.next_step <= step < total_steps:
            return total_steps
        self.next_step = step + max(int(_REVISION_FRACTION * step), _MIN_REVISION_STEPS)
        self._timings.append((step, self.clock()))
        if (estimate := self.communicator.broadcast(self._estimate_total_steps())) is None:
            return total_steps
        length = min(max(estimate, step + 1), self.max_steps)
        if self._has_revised and abs(length - total_steps) < _LENGTH_TOLERANCE * total_steps:
            return total_steps
        self._has_revised = True
        self.on_change(length)
        return length
