"""The graph of a bioimage.io package, which normalises, rescales, runs the network and decodes flows to labels."""

import itertools
from typing import Any, NamedTuple

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cpn.config.model_metadata import ModelMetadata, Thresholds
from cpn.exporters.bioimageio.normalisation import normalise_pixels
from cpn.exporters.bioimageio.operators import (
    arange,
    find_nonzero,
    get_axis_length,
    get_interpolation_taps,
    pad_symmetric,
    sum_by_group,
    take,
)
from cpn.exporters.onnx_graph import DetectorGraph
from cpn.measurement.options import TILE_ALIGNMENT
from cpn.models.network import DenseMaps, compute_dense_maps
from cpn.models.proposals import to_contours
from cpn.ops.flows import FLOW_STEPS, FLOW_X, FLOW_Y, FOREGROUND, WEAK_FLOW
from cpn.ops.warp import get_antialias_blur
from cpn.prediction.decoding import MIN_BORDER_DIVERGENCE, MIN_PROPOSAL_SCORE
from cpn.prediction.detectors.torch_detector import ScoreMaps
from cpn.transforms.normalisation import get_fill_value

#: Paths are followed for 2 to the power of this many rounds of `FLOW_STEPS`, which is over a thousand pixels.
_DOUBLINGS = 8
#: Sinks within this many pixels along both axes belong to one basin.
_SINK_RADIUS = 3


class PeakProposals(NamedTuple):
    """P contour proposals at the peaks of the score map."""

    #: P x (x, y), where each starts, and P x (left, top, right, bottom).
    origins: Tensor
    boxes: Tensor
    scores: Tensor
    #: The values by which they are ranked.
    weights: Tensor
    #: False for the first, which is a placeholder, and for those that are too uncertain.
    is_valid: Tensor


@torch.jit.script_if_tracing
def _find_roots(roots: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Return for each node in `roots` (0, 1, ...) the lowest node that the edges from `first` to `second` connect it
    with.
    """
    has_unmerged = True
    while has_unmerged:
        a, b = roots.gather(0, first), roots.gather(0, second)
        has_unmerged = bool((a - b).abs().max() > 0)
        # Edges within one component write to node 0. Of several writes to one node, any one is valid.
        targets = torch.maximum(a, b) * (a != b).long()
        roots = roots.scatter(0, targets, torch.minimum(torch.minimum(a, b), roots.gather(0, targets))).view(-1)
        roots = roots.gather(0, roots.gather(0, roots))
    return roots.view(-1)


def _argmax_by_group(groups: Tensor, values: Tensor, count: Any) -> Tensor:
    """Return the index of the highest positive value in each of `count` groups; 0 for group 0 and empty groups."""
    # Sorting replaces `scatter_reduce`, which needs ONNX opset 18.
    indices, by_value = arange(values.shape[0], values), values.argsort()
    order = take(by_value, (take(groups, by_value) * values.shape[0] + indices).argsort())
    sorted_groups = take(groups, order)
    targets = sorted_groups * (sorted_groups != F.pad(sorted_groups, (0, 1))[1:]).long()
    return (arange(count, values) * 0).scatter(0, targets, order * (targets > 0).long())


def _find_path_ends(pixels: Tensor, is_foreground: Tensor) -> Tensor:
    """Return for each pixel, in flat order, one of the pixels at which its path along the flows ends."""
    width, starts = get_axis_length(pixels, 2), find_nonzero(is_foreground)
    points = torch.stack([starts % width, starts // width], 1).float()
    max_coordinates = torch.stack([width, get_axis_length(pixels, 1)]) - 1.0
    for _ in range(FLOW_STEPS):
        grid = (2 * points / max_coordinates.clamp(min=1) - 1)[None, None]
        flows = F.grid_sample(pixels[None, FLOW_X:], grid, align_corners=True)[0, :, 0].T
        step = flows / flows.square().sum(1, keepdim=True).sqrt().clamp(min=WEAK_FLOW)
        points = torch.minimum((points + step).clamp(min=0), max_coordinates)
    x, y = (points + 0.5).long().unbind(1)
    pixel_indices = arange(is_foreground.shape[0], pixels)
    successors = torch.where(is_foreground, pixel_indices.scatter(0, starts, y * width + x), pixel_indices)
    for _ in range(_DOUBLINGS):
        successors = take(successors, successors)
    return successors


def _find_basins(pixels: Tensor) -> tuple[Tensor, Any]:
    """Return H x W basin ids, with 0 for the background, and an exclusive upper bound of the ids."""
    is_foreground = pixels[FOREGROUND].flatten() > 0
    ends = _find_path_ends(pixels, is_foreground)
    is_sink = (sum_by_group(ends, is_foreground, is_foreground.shape[0]) > 0).long()
    sink_ids = is_sink.cumsum(0) * is_sink
    padded = F.pad(sink_ids.view(pixels.shape[1:]), (_SINK_RADIUS,) * 4)
    sinks, offsets = find_nonzero(padded > 0), arange(2 * _SINK_RADIUS + 1, pixels) - _SINK_RADIUS
    flat_offsets = (offsets[:, None] * padded.shape[1] + offsets).flatten()
    neighbour_ids = take(padded.flatten(), (sinks[:, None] + flat_offsets).clamp(min=0))
    nodes = arange(sinks.shape[0], pixels)
    source_ids = nodes[:, None].expand_as(neighbour_ids)
    roots = _find_roots(
        nodes,
        source_ids.flatten(),
        torch.where((neighbour_ids > 0) & (source_ids > 0), neighbour_ids, source_ids).flatten(),
    )
    return (take(roots, take(sink_ids, ends)) * is_foreground.long()).view(pixels.shape[1:]), sinks.shape[0]


def _select_best_proposals(basins: Tensor, count: Any, proposals: PeakProposals) -> Tensor:
    """Return for each basin the index of the best proposal that starts in it or on its edge, or 0 for none."""
    size = torch.stack([get_axis_length(basins, 1), get_axis_length(basins, 0)])
    origins = proposals.origins
    corners = [torch.minimum(rounded.long().clamp(min=0), size - 1) for rounded in (origins.floor(), origins.ceil())]
    indices = torch.stack([y[:, 1] * size[0] + x[:, 0] for y, x in itertools.product(corners, corners)])
    is_valid = proposals.is_valid & ((origins < size).long().sum(1) > 1)
    return _argmax_by_group(take(basins.flatten(), indices).amax(0) * is_valid.long(), proposals.weights, count)


def _compute_box_iou(first: Tensor, second: Tensor) -> Tensor:
    top_left, bottom_right = torch.maximum(first[:, :2], second[:, :2]), torch.minimum(first[:, 2:], second[:, 2:])
    overlap_sides = (bottom_right - top_left).clamp(min=0)
    intersection, a, b = (
        sides[:, 0] * sides[:, 1] for sides in (overlap_sides, *(box[:, 2:] - box[:, :2] for box in (first, second)))
    )
    return intersection / (a + b - intersection).clamp(min=1e-6)


def _merge_basins(basins: Tensor, count: Any, pixels: Tensor, proposals: PeakProposals, nms: float) -> Tensor:
    """Merge adjacent basins whose proposals overlap, unless their flows diverge along the border."""
    source_ids = torch.cat([basins[:, :-1].flatten(), basins[:-1].flatten()])
    neighbour_ids = torch.cat([basins[:, 1:].flatten(), basins[1:].flatten()])
    flow_x, flow_y = pixels[FLOW_X], pixels[FLOW_Y]
    divergence = torch.cat([(flow_x[:, 1:] - flow_x[:, :-1]).flatten(), (flow_y[1:] - flow_y[:-1]).flatten()])
    contacts = find_nonzero((source_ids != neighbour_ids) & (source_ids > 0) & (neighbour_ids > 0))
    source_ids, neighbour_ids, divergence = (
        take(source_ids, contacts),
        take(neighbour_ids, contacts),
        take(divergence, contacts),
    )
    pairs, border = torch.unique(
        torch.minimum(source_ids, neighbour_ids) * count + torch.maximum(source_ids, neighbour_ids), return_inverse=True
    )
    is_diverging = take(sum_by_group(border, divergence - MIN_BORDER_DIVERGENCE, pairs.shape[0]), border) >= 0
    best = _select_best_proposals(basins, count, proposals)
    first, second = take(best, source_ids), take(best, neighbour_ids)
    overlap = _compute_box_iou(proposals.boxes.index_select(0, first), proposals.boxes.index_select(0, second))
    should_merge = (overlap > nms) & (first > 0) & (second > 0) & ~is_diverging
    return take(
        _find_roots(arange(count, pixels), source_ids, torch.where(should_merge, neighbour_ids, source_ids)), basins
    )


def _resample_basins(basins: Tensor, pixels: Tensor, size: Any, scale: float) -> Tensor:
    """Resample `basins` to an image of `size`, which the network processed at `scale`.

    Each pixel is assigned to the basin that has most of the weight of its four neighbours.
    """
    rows, columns = (get_interpolation_taps(size[axis], scale, get_axis_length(basins, axis)) for axis in range(2))
    corners = [
        (y[:, None] * basins.shape[1] + x, a[:, None] * b) for (y, a), (x, b) in itertools.product(rows, columns)
    ]
    indices, weights = (torch.stack(parts) for parts in zip(*corners, strict=True))
    foreground = (take(pixels[FOREGROUND].flatten(), indices) * weights).sum(0) > 0
    neighbour_ids = take(basins.flatten(), indices)
    half = (weights * (neighbour_ids > 0).float()).sum(0) / 2
    votes = [
        basin * ((weights * (neighbour_ids == basin).float()).sum(0) > half).long() for basin in neighbour_ids.unbind(0)
    ]
    return torch.stack(votes).amax(0) * foreground.long()


def _fill_largest_components(labels: Tensor, count: Any) -> Tensor:
    """Keep the largest component of each object and fill its holes, as a contour does.

    Components consist of runs of one label in flat order. Padding joins all outer background into one component with
    run 0.
    """
    padded = F.pad(labels, (1, 1, 1, 1))
    flat, width = padded.flatten(), padded.shape[1]
    changes = F.pad((flat[1:] != flat[:-1]).long(), (1, 0))
    run_at, starts = changes.cumsum(0), find_nonzero(changes > 0)
    runs, label = arange(starts.shape[0], labels), take(flat, starts)

    # Where two runs touch, one of them starts. Objects also touch at corners, and the background does not.
    steps = [-width, width, -width - 1, width - 1]
    neighbour_ids = take(run_at, torch.stack([starts + step for step in steps]).clamp(min=0))
    is_diagonal = (arange(4, labels) >= 2)[:, None]
    is_touching = (take(label, neighbour_ids) == label) & ((label > 0) | ~is_diagonal)
    source_ids = runs.expand_as(neighbour_ids)
    component = _find_roots(runs, source_ids.flatten(), torch.where(is_touching, neighbour_ids, source_ids).flatten())
    areas = sum_by_group(take(component, run_at), flat >= 0, runs.shape[0])
    largest = (component == take(_argmax_by_group(label, areas, count), label)).long()

    before, after = F.pad(label[:-1], (1, 0)), F.pad(label[1:], (0, 1))
    enclosing_label = take(before, component)
    adjacent_labels = torch.cat([before[None], after[None], take(label, neighbour_ids[:2])])
    other_label_counts = ((adjacent_labels > 0) & (adjacent_labels != enclosing_label)).float().sum(0)
    is_hole = (label == 0) & (take(sum_by_group(component, other_label_counts, runs.shape[0]), component) == 0)
    filled = torch.where(is_hole, enclosing_label * take(largest, (component - 1).clamp(min=0)), label * largest)
    return take(filled, run_at).view(padded.shape)[1:-1, 1:-1]


def decode_labels(pixels: Tensor, proposals: PeakProposals, thresholds: Thresholds, size: Any, scale: float) -> Tensor:
    """Return the labels 1, 2, ... of an image of `size`, from the 4 x H x W map of that image resized by `scale`."""
    basins, count = _find_basins(pixels)
    basins = _merge_basins(basins, count, pixels, proposals, thresholds.nms)
    best = _select_best_proposals(basins, count, proposals)
    areas = sum_by_group(basins, basins > 0, count).clamp(min=1)
    flow_lengths = sum_by_group(basins, pixels[FLOW_X:].square().sum(0).sqrt(), count) / areas
    is_selected = (best > 0) & ((take(proposals.scores, best) + flow_lengths.clamp(max=1)) / 2 > thresholds.score)
    if scale != 1:
        basins = _resample_basins(basins, pixels, size, scale)
    labels = _fill_largest_components(basins * take(is_selected.long(), basins), count)
    is_present = (sum_by_group(labels, labels > 0, count) > 0).long()
    return take(is_present.cumsum(0), labels)


def _rescale_image(image: Tensor, scale: float, kernel: Tensor) -> Tensor:
    """Blur `image` (C x H x W) along both axes with the 1 x 1 x K x 1 `kernel`, and resize it by `scale`."""
    radius = round(4 * get_antialias_blur(scale)[0])
    for axis in (1, 2):
        if radius:
            image = F.conv2d(
                pad_symmetric(image, axis, radius, radius)[:, None], kernel if axis == 1 else kernel.transpose(2, 3)
            )[:, 0]
        length = get_axis_length(image, axis)
        (a, first), (b, second) = (
            (image.index_select(axis, indices), weights[:, None] if axis == 1 else weights)
            for indices, weights in get_interpolation_taps((length * scale).ceil().long(), 1 / scale, length)
        )
        image = a * first + b * second
    return image


class LabelGraph(nn.Module):
    """Maps 1 x C x H x W raw pixels to 1 x 1 x H x W labels, both float32."""

    #: (4 x order) x (S x 2): from Fourier coefficients to the S points of a contour.
    basis: Tensor
    #: buckets x 1 x 1 x S: the weight of each bucket of the refinement field for each point.
    blend: Tensor
    #: The blur that prevents aliasing when the image shrinks.
    kernel: Tensor

    def __init__(self, network: Any, metadata: ModelMetadata, scale: float, channels: int, is_rgb: bool) -> None:
        """Wrap `network`, which must be in evaluation mode and is modified in place.

        Images are resized by `scale`. They have `channels` channels, which are true colours if `is_rgb` is set.
        """
        super().__init__()
        self.heads, self.metadata, self.scale = DetectorGraph(network, with_pixels=True), metadata, scale
        self.channels, self.is_rgb = channels, is_rgb
        sampling = torch.linspace(0, 1, network.samples)
        terms, buckets = 4 * network.order, network.core.refinement_buckets
        contours = to_contours(torch.eye(terms).view(1, terms, -1, 4), torch.zeros(1, terms, 2), sampling[None])
        self.register_buffer("basis", contours[0].flatten(1))
        position = sampling * buckets - 0.5
        lower, upper = (F.one_hot((position.floor().long() + step) % buckets, buckets).float().T for step in (0, 1))
        self.register_buffer("blend", torch.lerp(lower, upper, position % 1)[:, None, None])
        sigma = get_antialias_blur(scale)[0]
        kernel = cv2.getGaussianKernel(2 * round(4 * sigma) + 1, sigma)
        self.register_buffer("kernel", torch.from_numpy(kernel).float()[None, None])
        self.eval().requires_grad_(False)

    def _refine_contours(self, contours: Tensor, field: Tensor | None, max_coordinates: Tensor) -> Tensor:
        """Displace P x S x 2 `contours` by the 1 x (2 x buckets) x H x W `field`, clamped from 0 to the (x, y)
        `max_coordinates`.
        """
        for _ in range(0 if field is None else self.heads.network.refinement_iterations):
            assert field is not None
            points = torch.minimum(contours.round().clamp(min=0), max_coordinates)
            x, y = points.long().unbind(2)
            displacements = field[0].flatten(1).index_select(1, (y * field.shape[3] + x).flatten())
            contours = points + (displacements.view(-1, 2, *x.shape) * self.blend).sum(0).permute(1, 2, 0)
        return torch.minimum(contours.clamp(min=0), max_coordinates)

    def _propose_at_peaks(self, maps: DenseMaps, tile: Tensor) -> PeakProposals:
        network, score_maps = self.heads.network, ScoreMaps.from_logits(maps.logits[0])
        cells, width = find_nonzero(score_maps.find_peaks(MIN_PROPOSAL_SCORE)), get_axis_length(score_maps.scores, 1)
        size = torch.stack([get_axis_length(tile, 2), get_axis_length(tile, 1)]).float()
        stride = size / torch.stack([width, get_axis_length(score_maps.scores, 0)])
        cell = torch.stack([cells % width, cells // width], 1)
        heads = self.heads.apply_heads(maps, cell[:, 1], cell[:, 0])
        offsets = (heads["fourier"][:, : 4 * network.order] @ self.basis).view(-1, network.samples, 2)
        contours = self._refine_contours(
            (offsets + (cell + heads["location"])[:, None]) * stride, maps.refinement_field, size - 1
        )
        scores = weights = score_maps.scores.flatten().gather(0, cells)
        is_valid = arange(cells.shape[0], cells) > 0
        if "uncertainty" in heads:
            certainty = 1 - heads["uncertainty"].mean(1)
            if network.certainty_thresh is not None:
                is_valid = is_valid & (certainty > network.certainty_thresh)
            if network.uncertainty_nms:
                weights = scores * certainty
        boxes = torch.cat([contours.amin(1), contours.amax(1)], 1)
        return PeakProposals((cell + 0.5) * stride - 0.5, boxes, scores, weights, is_valid)

    def _prepare_input(self, pixels: Tensor) -> Tensor:
        """Normalise `pixels` and fill the network's channels as `fill_channels` does. The input may have fewer channels
        than declared.
        """
        method = self.metadata.data_norm_method or "cstm"
        network_channels = self.heads.network.hparams["in_channels"]
        repeats_channel = method != "centred" or network_channels == 3
        channel_indices, input_channels = arange(self.channels, pixels), get_axis_length(pixels, 0)
        is_kept = (
            (channel_indices < input_channels) | (input_channels == 1)
            if repeats_channel
            else channel_indices < input_channels
        )
        source_indices = torch.minimum(channel_indices, input_channels - 1)
        pixels = pixels.index_select(0, source_indices) * is_kept.float().view(-1, 1, 1)
        tile = normalise_pixels(pixels, method, self.channels, self.is_rgb)
        empty = tile[:1] if repeats_channel and self.channels == 1 else tile[:1] * 0 + get_fill_value(method)
        return torch.cat([tile, *[empty] * (network_channels - self.channels)])

    def forward(self, image: Tensor) -> Tensor:
        tile = self._prepare_input(image[0])
        if self.scale != 1:
            tile = _rescale_image(tile, self.scale, self.kernel)
        height, width = tile.shape[1:]
        tile = pad_symmetric(pad_symmetric(tile, 1, 0, -height % TILE_ALIGNMENT), 2, 0, -width % TILE_ALIGNMENT)
        maps = compute_dense_maps(self.heads.network, tile[None])
        assert maps.pixels is not None
        pixels, proposals = maps.pixels[0, :, :height, :width], self._propose_at_peaks(maps, tile)
        labels = decode_labels(pixels, proposals, self.metadata.thresholds, image.shape[2:], self.scale)
        return labels.float()[None, None]


class InstanSegAdapter(nn.Module):
    """The interface that QuPath's InstanSeg extension calls. `args` selects outputs, and this graph has only one."""

    def __init__(self, traced: nn.Module) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, x: Tensor, args: Any = None) -> Tensor:
        return self.traced(x)
