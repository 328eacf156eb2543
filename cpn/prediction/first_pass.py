"""One pass of the network over a small image, which serves both to estimate its scale and to segment it."""

import math
from dataclasses import dataclass

from cpn.measurement.options import Options
from cpn.prediction.detectors.interface import LoadedModel
from cpn.prediction.inference import DecodedImage, TiledDetection
from cpn.prediction.scale import ESTIMATION_SCORE, DiameterEstimate, estimate_from_detections
from cpn.prediction.tiling import WindowReader

#: The pass is wasted if the image needs another scale. Above this many pixels at the network's scale, that risk
#: outweighs the cost of the views that `cpn.prediction.scale` evaluates.
_MAX_PIXELS = 2**19


@dataclass
class FirstPass:
    """Holds the network's output from the estimation of the scale until the segmentation."""

    decoded: DecodedImage | None = None

    def estimate_diameter(
        self, model: LoadedModel, read: WindowReader, size: tuple[int, int], scale: float
    ) -> DiameterEstimate | None:
        """Segment an image of `size` at `scale`, and return its diameter estimate if that is conclusive.

        Return None without running the network unless the image is one small tile and `model` uses flow decoding.
        """
        if math.prod(size) * scale**2 > _MAX_PIXELS or not model.thresholds.finish:
            return None
        thresholds = model.thresholds._replace(score=min(model.thresholds.score, ESTIMATION_SCORE))
        detection = TiledDetection([model.with_thresholds(thresholds)], [read], size, scale, Options())
        if len(detection.tiles) > 1:
            return None
        objects, detections = detection.run_in_memory()
        self.decoded = DecodedImage(scale, objects, detections)
        estimate = estimate_from_detections(
            objects[objects.scores > ESTIMATION_SCORE], detections, math.prod(size), scale
        )
        return estimate if estimate.is_conclusive else None
