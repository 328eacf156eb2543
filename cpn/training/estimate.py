"""The estimated duration, memory and loader throughput of a run, and their description for the user."""

from dataclasses import dataclass, replace
from typing import Self

from cpn.utils.progress import format_duration


@dataclass(frozen=True)
class RunEstimate:
    """Measurements of one rank, from which the duration of the run follows."""

    #: The model name of the GPU or XLA device; None for CPUs.
    device_name: str | None
    rank_count: int
    #: Per rank.
    thread_count: int
    worker_count: int
    step_count: int
    crops_per_step: int
    #: The measured fraction of the batch. Below 1, `step_seconds` and `peak_memory_gib` are extrapolated linearly.
    batch_fraction: float
    #: One optimiser step without loading, and the loading of its crops by one process.
    step_seconds: float
    loader_seconds: float
    #: Totals for the run: compilation and the first decoding of each image; validation and the test.
    warm_up_seconds: float
    validation_seconds: float
    #: The peak of a step: the memory allocated on a GPU, or the resident memory on CPUs. None on XLA devices.
    peak_memory_gib: float | None
    #: The host memory of the image cache, per node.
    cache_gib: float
    #: The part of `validation_seconds` that follows the last step.
    final_scoring_seconds: float = 0.0

    @property
    def loader_keeps_up(self) -> bool:
        """Whether the loader workers prepare a step's crops in less time than a step takes."""
        return self.loader_seconds <= self.worker_count * self.step_seconds

    @property
    def total_seconds(self) -> float:
        if not self.worker_count:
            seconds_per_step = self.step_seconds + self.loader_seconds
        else:  # on CPUs, the workers use the same cores as the step
            contention_seconds = 0 if self.device_name else self.loader_seconds / self.thread_count
            seconds_per_step = max(self.step_seconds + contention_seconds, self.loader_seconds / self.worker_count)
        return self.warm_up_seconds + self.step_count * seconds_per_step + self.validation_seconds

    def limit_duration(self, seconds: float) -> Self:
        """Return the estimate of the longest run that takes at most `seconds`, or else of a single step."""
        fixed_seconds = self.warm_up_seconds + self.final_scoring_seconds
        fraction = min(max(seconds - fixed_seconds, 0) / (self.total_seconds - fixed_seconds), 1)
        earlier_seconds = fraction * (self.validation_seconds - self.final_scoring_seconds)
        return replace(
            self,
            step_count=max(int(fraction * self.step_count), 1),
            validation_seconds=self.final_scoring_seconds + earlier_seconds,
        )

    @property
    def device_hours(self) -> float:
        """The GPU hours of all ranks, or on CPUs the core hours."""
        return self.total_seconds / 3600 * self.rank_count * (1 if self.device_name else self.thread_count)

    def _describe_loader(self) -> str:
        rate = f"one process loads {self.crops_per_step / self.loader_seconds:.0f} crops per second"
        if not self.worker_count:
            fraction = self.loader_seconds / (self.loader_seconds + self.step_seconds)
            return f"has no workers, so loading takes {fraction:.0%} of each step; {rate}"
        if self.loader_keeps_up:
            return f"keeps up with {self.worker_count} workers; {rate}"
        required_count = int(self.loader_seconds / self.step_seconds) + 1
        return (
            f"does not keep up with {self.worker_count} workers; {rate}. Use -w {required_count} and "
            f"{required_count + 1} cores per rank"
        )

    def describe(self) -> str:
        hardware = self.device_name or f"CPU (threads: {self.thread_count})"
        extrapolation = f", extrapolated from {self.batch_fraction:.0%} of a batch" if self.batch_fraction < 1 else ""
        memory = (
            "unknown on this device" if self.peak_memory_gib is None else f"{self.peak_memory_gib:.1f} GiB per rank"
        )
        lines = [
            f"Estimate for {self.rank_count} x {hardware}{extrapolation}:",
            f"  Duration: {format_duration(self.total_seconds)} ({self.step_count} steps of {self.step_seconds:.3g} s "
            f"without loading; {format_duration(self.validation_seconds)} of validation)",
            f"  Device hours: {self.device_hours:.3g} {'device' if self.device_name else 'core'} hours",
            f"  Peak memory: {memory}; the image cache takes {self.cache_gib:.1f} GiB of RAM per node",
            f"  Loader: {self._describe_loader()}",
        ]
        if self.device_name is None:
            lines.append(
                "  Unknown without a GPU: the duration on GPUs, GPU hours, GPU memory, and whether the loader keeps up "
                "with a GPU. Repeat --dry-run on a GPU node for these."
            )
        return "\n".join(lines)
