"""The arguments and the result of a training job."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cpn.config.settings import Config
from cpn.training.estimate import RunEstimate


@dataclass(frozen=True)
class Factories:
    """User-supplied factories; docs/python.md gives their signatures."""

    train_data: Callable[[Config], Sequence[Any]] | None = None
    val_data: Callable[[Config], Sequence[Any]] | None = None
    model: Callable[[Config], Any] | None = None
    optimizer: Callable[[list[Any], Config], Any] | None = None
    scheduler: Callable[[Any, int], Any] | None = None

    @property
    def used_names(self) -> list[str]:
        return [name for name, factory in vars(self).items() if factory is not None]


@dataclass(frozen=True)
class TrainingJob:
    #: None resumes the run `resume` with its stored settings and the `overrides`.
    config: Config | None
    overrides: tuple[str, ...] = ()
    #: None means ./inputs, or the input path of the resumed run.
    input_path: Path | None = None
    output_path: Path = Path("outputs")
    name: str | None = None
    resume: Path | None = None
    workers: int | None = None
    device: str = "auto"
    backend: str = "auto"
    dry_run: bool = False
    #: Limits the cores of a rank, so that a dry run on a login node represents a job with this many.
    max_cores: int | None = None
    #: The `time.time()` from which `max_minutes` counts. `run_training` sets it.
    start_time: float = 0.0
    factories: Factories = field(default_factory=Factories)
    on_epoch: Callable[[dict[str, Any]], None] | None = None
    progress: Callable[[int, int], object] | None = None
    cancel: threading.Event | None = None


@dataclass(frozen=True)
class Run:
    """The result of `cpn.train`."""

    #: The run directory, which `cpn.Predictor` accepts as a model. None after a dry run.
    folder: Path | None
    #: The F1 at IoU 0.5 of the best model, on the validation and on the test images; None where there are none.
    best_f1: float | None = None
    test_f1: float | None = None
    #: Set only by a dry run.
    estimate: RunEstimate | None = None
