"""The step cost of a checkpoint and its score on a user's training images, by which `auto_plan` compares them."""

import statistics
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from cpn.config.settings import Config
from cpn.data.records import Example, Record
from cpn.distributed.communicator import Communicator
from cpn.models.build import build_network
from cpn.models.locate import resolve_model_path
from cpn.models.model_file import load_model_file
from cpn.models.network import EXAMPLE_SIZE, compute_dense_maps
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.detectors.torch_detector import load_torch
from cpn.prediction.scale import make_centred_window
from cpn.training.validation import LabelledPixels, score_model

#: The side length of a scored window at the model's scale, and the maximum side length that is read, in pixels.
_WINDOW_SIDE, _MAX_READ_SIDE = 256, 2048
_SCALE_RANGE = 1 / 16, 4.0
#: The floating-point operations per pixel of a forward pass of cpu.json's network, whose step cost is 1.
_REFERENCE_OPERATIONS = 17_000
#: Wider layers use a core more efficiently, so the time of a step grows with this power of the operations.
_COST_EXPONENT = 0.75


def estimate_step_cost(checkpoint: str) -> float:
    """Return the CPU time per pixel of a training step of `checkpoint`, relative to that of cpu.json's network."""
    architecture = load_model_file(resolve_model_path(checkpoint)).architecture.without_pretrained()
    with torch.random.fork_rng(devices=[]):
        network, _ = build_network(architecture)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        compute_dense_maps(network.eval(), torch.zeros(1, architecture.kwargs["in_channels"], *[EXAMPLE_SIZE] * 2))
    return round((counter.get_total_flops() / EXAMPLE_SIZE**2 / _REFERENCE_OPERATIONS) ** _COST_EXPONENT, 1) or 0.1


def _score_window(model: LoadedModel, example: Example) -> float:
    """Return the F1 in a window around one object of `example`, which is rescaled to the model's diameter."""
    assert model.metadata.diameter is not None and example.sizes is not None
    scale = float(np.clip(model.metadata.diameter / example.sizes.diameter, *_SCALE_RANGE))
    region = Window.from_centre(example.image.size, _MAX_READ_SIDE)
    foreground = np.argwhere((example.labels.read(region) > 0).any(2))
    y, x = (foreground[len(foreground) // 2] + (region.top, region.left)).tolist()
    window = make_centred_window(x, y, min(round(_WINDOW_SIDE / scale), _MAX_READ_SIDE), example.image.size)
    pixels = LabelledPixels(example.normalised.read(window), example.labels.read(window))
    model = LoadedModel(model.detector, model.metadata.replace_fields(rescale=scale, auto_diameter=False))
    result = score_model(model, 1, lambda _: pixels, [model.thresholds], Communicator(), lambda: False)
    assert result is not None
    return result.f1


def score_checkpoint(config: Config, records: Sequence[Record]) -> float:
    """Return the mean F1 of the untrained `config.checkpoint` on `records`, each of which must contain an object.

    The model runs on the CPU, so that the result does not depend on the devices of the run.
    """
    with torch.random.fork_rng(devices=[]):
        model = load_torch(config.checkpoint, "cpu", amp=False)
    return statistics.mean(_score_window(model, record.open(config)) for record in records)
