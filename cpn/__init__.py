"""Train and apply Contour Proposal Networks. Public names are imported on first use, so `import cpn` is fast."""

import atexit
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cpn.config.schedule import Schedule as Schedule
    from cpn.config.settings import Config as Config
    from cpn.evaluation.api import evaluate as evaluate
    from cpn.evaluation.metrics import Evaluation as Evaluation
    from cpn.exporters.api import export as export
    from cpn.prediction.batch.plan import Summary as Summary
    from cpn.prediction.options import MeasureOptions as MeasureOptions
    from cpn.prediction.options import PredictOptions as PredictOptions
    from cpn.prediction.prediction import Prediction as Prediction
    from cpn.prediction.predictor import Predictor as Predictor
    from cpn.prediction.predictor import measure as measure
    from cpn.training.api import train as train
    from cpn.training.job import Run as Run
    from cpn.utils.errors import InputError as InputError
    from cpn.utils.errors import RunError as RunError
    from cpn.utils.errors import Stopped as Stopped

__version__ = "0.4.0"

_MODULES_BY_NAME = {
    "Config": "cpn.config.settings",
    "Evaluation": "cpn.evaluation.metrics",
    "InputError": "cpn.utils.errors",
    "MeasureOptions": "cpn.prediction.options",
    "PredictOptions": "cpn.prediction.options",
    "Prediction": "cpn.prediction.prediction",
    "Predictor": "cpn.prediction.predictor",
    "Run": "cpn.training.job",
    "RunError": "cpn.utils.errors",
    "Schedule": "cpn.config.schedule",
    "Stopped": "cpn.utils.errors",
    "Summary": "cpn.prediction.batch.plan",
    "evaluate": "cpn.evaluation.api",
    "export": "cpn.exporters.api",
    "measure": "cpn.prediction.predictor",
    "train": "cpn.training.api",
}
__all__ = list(_MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'cpn' has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)


@atexit.register
def _abort_failed_mpi_job() -> None:
    """Abort the job if a script that initialised MPI itself failed on this rank, since the others would block."""
    if "mpi4py.MPI" in sys.modules:
        import_module("cpn.distributed.communicator").abort_after_uncaught_error()
