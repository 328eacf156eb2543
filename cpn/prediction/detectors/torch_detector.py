"""A detector for celldetection networks. It computes scores first, and the shape heads only where the score passes."""

import copy
import hashlib
import itertools
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from cpn.config.model_metadata import ARGMAX_SCORE_THRESHOLD, PREPROCESSING_KEYS, ModelMetadata, Thresholds
from cpn.distributed.accelerators import get_accelerator
from cpn.measurement.objects import Objects, suppress_clipped_boxes
from cpn.models import model_file
from cpn.models.build import build_network, infer_architecture
from cpn.models.locate import resolve_model_path
from cpn.models.model_file import ModelFile
from cpn.models.network import SHAPE_HEADS, DenseMaps, compute_dense_maps, get_head
from cpn.models.proposals import propose_contours
from cpn.ops.windows import Window
from cpn.prediction.detectors.interface import Detection, LoadedModel, Peaks, ProposalQuery
from cpn.utils.errors import InputError, summarize_error


def read_model(source: Any) -> ModelFile:
    """Read a model. `source` is what `resolve_model_path` takes, or a celldetection network."""
    if isinstance(source, str | Path):
        return replace(model_file.load_model_file(resolve_model_path(source)), training=None)
    architecture = infer_architecture(copy.deepcopy(source), 3)
    architecture.kwargs.update(score_thresh=source.score_thresh, nms_thresh=source.nms_thresh)
    thresholds = Thresholds(
        source.score_thresh if source.score_channels == 1 else ARGMAX_SCORE_THRESHOLD, source.nms_thresh
    )
    return ModelFile(architecture, source.state_dict(), ModelMetadata(thresholds=thresholds))


def _fold_batch_norms(network: nn.Module) -> None:
    """Merge each BatchNorm into the convolution before it. The shape heads keep theirs: `propose_contours` applies
    them.
    """
    skipped_prefixes = tuple(f"core.{name}_head" for name in SHAPE_HEADS)
    for name, module in list(network.named_modules()):
        if type(module).forward is not nn.Sequential.forward or name.startswith(skipped_prefixes):
            continue
        for (first, layer), (second, norm) in itertools.pairwise(list(module._modules.items())):
            if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d and norm.track_running_stats:
                setattr(module, first, fuse_conv_bn_eval(layer, norm))
                setattr(module, second, nn.Identity())


def _has_finite_output(network: Any) -> bool:
    """Return whether a small tile gives finite output. Invalid arguments can build a network that fails only when it
    runs.
    """
    detector = TorchDetector(network, torch.device("cpu"))
    tile = np.zeros((1, 64, 64, detector.in_channels), np.float32)
    (detection,) = detector(tile, [ProposalQuery(Window(0, 0, 1, 1), -1.0)])
    return bool(np.isfinite(detection.foreground).all())


def build_inference_network(stored: ModelFile, source: Any) -> Any:
    """Build the network in evaluation mode on the CPU. It can no longer be trained."""
    name = source if isinstance(source, str | Path) else type(source).__name__
    try:
        network: Any = build_network(stored.architecture)[0]
        network.load_state_dict(stored.weights)
        _fold_batch_norms(network.eval())
        is_finite = _has_finite_output(network)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{name}: its weights and arguments do not fit its network ({summarize_error(error)}). Save the model "
            "again."
        ) from None
    if not is_finite:
        raise InputError(
            f"{name}: its network outputs non-finite values, as after a diverged run. Use an earlier model file."
        )
    return network


def compute_model_digest(stored: ModelFile, metadata: ModelMetadata) -> str:
    """Return a hash of the weights and settings. Result directories store it, so it must not change for an existing
    model.
    """
    network = stored.architecture
    settings = {key: getattr(metadata, key) for key in PREPROCESSING_KEYS}
    settings |= metadata.model_dump(exclude={*PREPROCESSING_KEYS, "thresholds"}, exclude_defaults=True)
    if metadata.thresholds.finish:
        settings["finish"] = True
    text = f"(Architecture(name={network.name!a}, kwargs={network.kwargs!a}, tweaks={network.tweaks!a}), {settings!a})"
    hasher = hashlib.sha256(text.encode())
    for tensor in stored.weights.values():
        hasher.update(tensor.cpu().double().numpy().tobytes())
    return hasher.hexdigest()


def load_torch(source: Any, device_name: str, amp: bool, threads: int | None = None) -> LoadedModel:
    stored, device = read_model(source), torch.device(device_name)
    network = build_inference_network(stored, source).to(device, memory_format=torch.channels_last)
    detector = TorchDetector(network, device, get_accelerator(device).get_autocast_dtype(amp), threads)
    return LoadedModel(
        detector, stored.metadata, partial(compute_model_digest, stored), accepts_grey=detector.in_channels == 3
    )


class ScoreMaps(NamedTuple):
    """The maps of the score head."""

    #: h x w: the probability of an object of any class, and the most probable object class.
    scores: Tensor
    classes: Tensor
    #: h x w x object classes; None for a single class.
    class_probabilities: Tensor | None

    @classmethod
    def from_logits(cls, logits: Tensor) -> "ScoreMaps":
        if len(logits) == 1:
            scores = logits[0].sigmoid()
            return cls(scores, torch.ones_like(scores, dtype=torch.int32), None)
        probabilities = logits.permute(1, 2, 0).softmax(2)
        class_probabilities = probabilities[..., 1:]
        return cls(1 - probabilities[..., 0], class_probabilities.argmax(2) + 1, class_probabilities)

    def select_above(self, min_score: float | Tensor, core: Any, size: Any) -> Tensor:
        """Return a mask of the cells above `min_score` that start in the (top, left, bottom, right) `core` of a tile of
        `size`.
        """
        (height, width), device = self.scores.shape, self.scores.device
        y = torch.arange(height, device=device)[:, None] * size[0] // height
        x = torch.arange(width, device=device) * size[1] // width
        top, left, bottom, right = core
        return (self.scores > min_score) & ((y >= top) & (y < bottom)) & ((x >= left) & (x < right))

    def find_peaks(self, min_score: float | Tensor) -> Tensor:
        local_maximum = F.max_pool2d(self.scores[None, None], 3, 1, 1)[0, 0]
        return (self.scores >= local_maximum) & (self.scores > min_score)


class _DeviceProposals(NamedTuple):
    """Device tensors with the fields of the proposals, their cells in the score map, and which rows are valid."""

    contours: Tensor
    boxes: Tensor
    scores: Tensor
    classes: Tensor
    uncertainty: Tensor
    weights: Tensor
    cells: Tensor
    is_valid: Tensor


class TorchDetector:
    def __init__(
        self, network: Any, device: torch.device, precision: torch.dtype | None = None, threads: int | None = None
    ) -> None:
        """Wrap `network`, which is in evaluation mode on `device`. If `threads` is None, torch's thread count
        is used.
        """
        self._accelerator, self._threads = get_accelerator(device), threads
        self.network, self.device, self.precision = network, device, precision
        self.in_channels: int = network.hparams["in_channels"]
        self.score_channels: int = network.score_channels
        self.samples: int = network.samples
        self.has_pixel_head = getattr(network, "pixel_head", None) is not None
        self.batch = self._accelerator.tile_batch_size
        # One pass keeps the device, or all of torch's threads, busy.
        self._lock = threading.Lock()

    def _propose_at_cells(
        self, maps: DenseMaps, size: tuple[int, int], cells: Tensor, scores: Tensor, classes: Tensor
    ) -> _DeviceProposals:
        """Compute the proposals at the flat indices `cells` of the score map."""
        sampling = torch.linspace(0, 1, self.samples, device=self.device)[None]
        proposals = propose_contours(self.network, maps, size, cells[None], sampling)
        contours, weights = proposals.final[0], scores[cells]
        boxes = torch.cat([contours.amin(1), contours.amax(1)], 1)
        is_valid = boxes.isfinite().all(1)
        if proposals.uncertainty is None:
            uncertainty = torch.full_like(boxes, torch.nan)
        else:
            uncertainty = proposals.uncertainty[0]
            if self.network.certainty_thresh is not None:
                is_valid &= uncertainty.mean(1) < 1 - self.network.certainty_thresh
            if self.network.uncertainty_nms:
                weights = weights * (1 - uncertainty.mean(1))
        return _DeviceProposals(
            contours, boxes, scores[cells], classes[cells].int(), uncertainty, weights, cells, is_valid
        )

    def _collect_proposals(
        self,
        maps: DenseMaps,
        size: tuple[int, int],
        score_maps: ScoreMaps,
        mask: Tensor,
        query: ProposalQuery | None = None,
    ) -> tuple[Objects, np.ndarray]:
        """Return the proposals where the h x w `mask` is set, and their cells.

        If `query` requests suppression, only the surviving contours are copied from the device.
        """
        elements_per_cell = get_head(self.network, "fourier").block[0].weight[0].numel() + 16 * self.samples
        chunks = [
            self._propose_at_cells(maps, size, cells, score_maps.scores.flatten(), score_maps.classes.flatten())
            for cells in mask.flatten()
            .nonzero()[:, 0]
            .split(max(2048, self._accelerator.max_patch_elements // elements_per_cell))
            if len(cells)
        ]
        if not chunks:
            return Objects.create_empty(self.samples), np.zeros(0, np.int64)
        proposals = _DeviceProposals(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))
        indices = proposals.is_valid.nonzero()[:, 0]
        if query is not None and query.nms is not None:
            boxes, weights = proposals.boxes[indices].cpu().numpy(), proposals.weights[indices].cpu().numpy()
            indices = indices[
                torch.from_numpy(suppress_clipped_boxes(boxes, weights, query.nms, query.image_size)).to(self.device)
            ]
        fields = {name: getattr(proposals, name)[indices].cpu().numpy() for name in Objects.__annotations__}
        return Objects(**fields), proposals.cells[indices].cpu().numpy()

    def _detect(self, maps: DenseMaps, size: tuple[int, int], query: ProposalQuery) -> Detection:
        """Detect objects in the `maps` of one tile."""
        score_maps = ScoreMaps.from_logits(maps.logits[0])
        proposals, _ = self._collect_proposals(
            maps, size, score_maps, score_maps.select_above(query.score, query.core, size), query
        )
        foreground, peaks = score_maps.scores.cpu().numpy(), None
        if query.peak_score is not None and maps.pixels is not None:
            pixels = maps.pixels[0].permute(1, 2, 0).float().contiguous().cpu().numpy()
            at_peaks, cells = self._collect_proposals(maps, size, score_maps, score_maps.find_peaks(query.peak_score))
            peaks = Peaks.from_grid_indices(at_peaks, cells, foreground.shape, pixels)
        sizes = None if maps.sizes is None else maps.sizes[0].softmax(0).cpu().numpy()
        probabilities = score_maps.class_probabilities
        return Detection(
            proposals, foreground, peaks, sizes, None if probabilities is None else probabilities.cpu().numpy()
        )

    def __call__(self, tiles: np.ndarray, queries: Sequence[ProposalQuery]) -> list[Detection]:
        # The current GPU, gradient mode and autocast are settings of the calling thread.
        on_device = self._accelerator.use_device(self._threads or torch.get_num_threads())
        autocast = torch.autocast(self.device.type, self.precision, enabled=self.precision is not None)
        with self._lock, on_device, torch.no_grad(), autocast:
            images = torch.from_numpy(tiles).to(self.device).expand(-1, -1, -1, self.in_channels).contiguous()
            maps = compute_dense_maps(self.network, images.permute(0, 3, 1, 2))
            size = tiles.shape[1], tiles.shape[2]
            return [self._detect(maps.select_image(index), size, query) for index, query in enumerate(queries)]
