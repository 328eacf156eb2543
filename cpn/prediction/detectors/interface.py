"""The detector protocol that every inference backend implements, with its input and output types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from cpn.config.model_metadata import ModelMetadata, Thresholds
from cpn.measurement.objects import Objects
from cpn.ops.windows import Window


class ProposalQuery(NamedTuple):
    """Selects the proposals of a tile that a detector returns."""

    #: Return proposals that originate in `core` and score above `score`; none at a score of 1.
    core: Window
    score: float
    #: If set, apply non-maximum suppression, with boxes clipped to `image_size`.
    nms: float | None = None
    image_size: tuple[int, int] | None = None
    #: If set, also return the `Peaks` above this score.
    peak_score: float | None = None


class Peaks(NamedTuple):
    """The input of flow decoding: the proposals at the 3 x 3 peaks of a tile's foreground, and the pixel head's map."""

    proposals: Objects
    #: N x (x, y): the origin of each proposal.
    origins: np.ndarray
    #: H x W x (foreground logit, overlap logit, flow x, flow y)
    pixels: np.ndarray

    @classmethod
    def from_grid_indices(
        cls, proposals: Objects, indices: np.ndarray, grid_shape: tuple[int, ...], pixels: np.ndarray
    ) -> "Peaks":
        """Create peaks from flat `indices` into a score map of shape `grid_shape`."""
        rows, columns = np.divmod(indices, grid_shape[1])
        stride_y, stride_x = np.divide(pixels.shape[:2], grid_shape)
        return cls(proposals, np.stack([(columns + 0.5) * stride_x, (rows + 0.5) * stride_y], 1) - 0.5, pixels)


class Detection(NamedTuple):
    proposals: Objects
    #: The probability of foreground, h x w at the resolution of the score head.
    foreground: np.ndarray
    peaks: Peaks | None = None
    #: From a size head, (1 + bins) x h x w: the probability of the background, and of each of `SIZE_BINS`.
    sizes: np.ndarray | None = None
    #: From a multi-class model, h x w x object classes: the probability of each class. They sum to `foreground`.
    class_probabilities: np.ndarray | None = None


class Detector(Protocol):
    in_channels: int
    #: 1 for a single class, otherwise the number of classes including the background.
    score_channels: int
    #: Points per contour.
    samples: int
    has_pixel_head: bool
    #: Default number of tiles per call.
    batch: int

    def __call__(self, tiles: np.ndarray, queries: Sequence[ProposalQuery]) -> list[Detection]:
        """Run the network on B x H x W x C `tiles` with values from 0 to 1, one query per tile. Thread-safe."""


@dataclass(frozen=True)
class LoadedModel:
    detector: Detector
    metadata: ModelMetadata
    #: Returns a digest of the weights, the model's arguments and the metadata passed to it.
    digest: Callable[[ModelMetadata], str] = repr
    #: Whether the model ships with cpn, so that the objects and images that it supports are known.
    is_built_in: bool = False
    #: Whether the detector also accepts one channel instead of three identical ones, which is faster.
    accepts_grey: bool = False

    @property
    def thresholds(self) -> Thresholds:
        """The effective thresholds: flow decoding requires a pixel head."""
        stored = self.metadata.thresholds
        return stored._replace(finish=stored.finish and self.detector.has_pixel_head)

    def with_thresholds(self, thresholds: Thresholds) -> "LoadedModel":
        return replace(self, metadata=self.metadata.replace_fields(thresholds=thresholds))
