"""Lineage repair: distinguishes divisions from segmentation errors by the tracks before and after them.

In two frames, a division is indistinguishable from two neighbours that shared one contour, or from an over-segmented
cell. The tracks on both sides resolve this.
"""

from collections.abc import Sequence

import numpy as np

from cpn.measurement.tracking.ellipses import Ellipses, find_nearest
from cpn.measurement.tracking.likelihoods import MotionModel, compute_link_costs
from cpn.measurement.tracking.linking import MIN_RELATIVE_SIZE
from cpn.measurement.tracking.motion import MAX_MISSED_FRAMES, FrameTransition

#: A daughter is accepted if it is detected in this many frames, or divides, or leaves the field or the movie.
_MIN_DAUGHTER_FRAMES = 3
#: Fragments that merge again after more frames than this are treated as separate cells.
_MAX_FRAGMENT_FRAMES = 5
#: A contour that abruptly grows to this multiple of its previous maximum size contains two cells.
_CLUMP_SIZE_RATIO = 1.5
#: Minimum cell cycle, as a fraction of the movie's mean time between divisions.
_MIN_CYCLE_FRACTION = 0.08
#: A track end and a track start are linked if the probability of their proximity arising by chance is below this.
_MAX_CHANCE_PROBABILITY = 0.05


class _LineageGraph:
    """Each object has up to two predecessors and two successors. Missing entries are -1, and come last."""

    def __init__(self, count: int) -> None:
        self.predecessors, self.successors = np.full((2, count, 2), -1)

    def add_edge(self, source: int, target: int) -> None:
        self.successors[source, int(self.successors[source, 0] >= 0)] = target
        self.predecessors[target, int(self.predecessors[target, 0] >= 0)] = source

    def remove_edge(self, source: int, target: int) -> None:
        for row, removed in ((self.successors[source], target), (self.predecessors[target], source)):
            row[:] = row[int(row[0] == removed)], -1

    def _trace_chain(
        self, start: int, forward_edges: np.ndarray, backward_edges: np.ndarray, max_length: float
    ) -> list[int]:
        chain = [start]
        while len(chain) < max_length:
            next_index, second_index = forward_edges[chain[-1]]
            if next_index < 0 or second_index >= 0 or backward_edges[next_index, 1] >= 0:
                break
            chain.append(next_index)
        return chain

    def trace_forward(self, start: int, max_length: float = np.inf) -> list[int]:
        """Return the objects from `start` until its track ends, splits or merges."""
        return self._trace_chain(start, self.successors, self.predecessors, max_length)

    def trace_backward(self, start: int) -> list[int]:
        """Return the objects from `start` backwards until its track begins, splits or merges."""
        return self._trace_chain(start, self.predecessors, self.successors, np.inf)


def _bridge_temporary_merge(
    graph: _LineageGraph, objects: Ellipses, merged_chain: list[int], motion_model: MotionModel
) -> None:
    """Resolve two cells that temporarily shared one contour. The larger keeps it, and the other track gets a gap."""
    sources, targets = graph.predecessors[merged_chain[0]].copy(), graph.successors[merged_chain[-1]].copy()
    sources = sources[np.argsort(-objects.sizes[sources])]
    displacement = objects.combine_pairs(targets[None]).centres - objects.combine_pairs(sources[None]).centres
    costs = [
        compute_link_costs(objects[sources].translate(displacement), objects[pairing], motion_model, 2).sum()
        for pairing in (targets, targets[::-1])
    ]
    other_target = targets[1] if costs[0] <= costs[1] else targets[0]
    graph.remove_edge(sources[1], merged_chain[0])
    graph.remove_edge(merged_chain[-1], other_target)
    graph.add_edge(sources[1], other_target)


def _resolve_merge(graph: _LineageGraph, objects: Ellipses, merged: int, motion_model: MotionModel) -> None:
    """Remove a merge, since cells do not merge. The shorter of the separate and merged periods is the error."""
    smaller, larger = (
        graph.trace_backward(index)
        for index in sorted(graph.predecessors[merged], key=lambda index: objects.sizes[index])
    )
    merged_chain, separate_frames = graph.trace_forward(merged), min(len(smaller), len(larger))
    splits_again, origin = graph.successors[merged_chain[-1], 1] >= 0, graph.predecessors[smaller[-1], 0]
    are_sisters = origin >= 0 and origin == graph.predecessors[larger[-1], 0]
    if (
        are_sisters
        and separate_frames <= _MAX_FRAGMENT_FRAMES
        and (separate_frames <= len(merged_chain) or not splits_again)
    ):
        graph.remove_edge(origin, smaller[-1])
    elif splits_again and len(merged_chain) <= max(separate_frames, MAX_MISSED_FRAMES):
        _bridge_temporary_merge(graph, objects, merged_chain, motion_model)
        return
    graph.remove_edge(smaller[0], merged)


def _is_persistent(graph: _LineageGraph, objects: Ellipses, frames: np.ndarray, start: int) -> bool:
    chain = graph.trace_forward(start, _MIN_DAUGHTER_FRAMES)
    last = chain[-1]
    return (
        len(chain) == _MIN_DAUGHTER_FRAMES
        or graph.successors[last, 0] >= 0
        or objects.is_truncated(last)
        or frames[last] == frames[-1]
    )


def _extrapolate_sizes(objects: Ellipses, frames: np.ndarray, history: list[int], growth: float) -> np.ndarray:
    """Extrapolate the size of each object in `history` to the frame of the latest one, at the rate `growth`."""
    return objects.sizes[history] * np.exp(max(growth, 0) * (frames[history[0]] - frames[history]))


def _find_before_clump(
    graph: _LineageGraph, objects: Ellipses, frames: np.ndarray, mother: int, growth: float
) -> int | None:
    """Return the mother's last contour before it merged with a neighbour, or None if it did not.

    A merge is a recent size increase far beyond `growth`.
    """
    history = graph.trace_backward(mother)
    extrapolated_sizes = _extrapolate_sizes(objects, frames, history, growth)
    for clump_frames in range(1, min(MAX_MISSED_FRAMES + 1, len(history))):
        if extrapolated_sizes[:clump_frames].min() > _CLUMP_SIZE_RATIO * extrapolated_sizes[
            clump_frames:
        ].max() and not objects.is_truncated(history[clump_frames]):
            return history[clump_frames]
    return None


def _is_mother_unchanged(
    graph: _LineageGraph, objects: Ellipses, frames: np.ndarray, mother: int, motion_model: MotionModel
) -> bool:
    """Return whether one daughter is at the mother's position, and their total size is far too large for a division.

    The reference is the larger of the mother's size and a typical cell's.
    """
    daughters = graph.successors[mother]
    displacements = objects.centres[daughters] - objects.centres[mother]
    max_size = max(_extrapolate_sizes(objects, frames, graph.trace_backward(mother), motion_model.growth).max(), 1)
    is_stationary = np.linalg.norm(displacements, axis=1).min() < np.linalg.norm(displacements.mean(0))
    return (
        is_stationary
        and objects.sizes[daughters].sum()
        > _CLUMP_SIZE_RATIO * np.exp(motion_model.birth + motion_model.growth) * max_size
    )


def _divides_within(graph: _LineageGraph, start: int, max_frames: float) -> bool:
    chain = graph.trace_forward(start, max_frames)
    return len(chain) <= max_frames and graph.successors[chain[-1], 1] >= 0


def _prune_false_division(
    graph: _LineageGraph,
    objects: Ellipses,
    frames: np.ndarray,
    mother: int,
    motion_model: MotionModel,
    min_cycle_frames: float,
) -> None:
    """Unlink a daughter that is short-lived, a tiny fragment, or a neighbouring cell.

    A daughter that divides immediately is the mother in metaphase, so its sister is a neighbour.
    """
    sizes = {
        index: np.median(objects.sizes[graph.trace_forward(index, _MIN_DAUGHTER_FRAMES)])
        for index in graph.successors[mother]
    }
    smaller, larger = daughters = np.array(sorted(sizes, key=sizes.__getitem__))
    dividing = np.array([_divides_within(graph, index, min_cycle_frames) for index in daughters])

    def find_less_similar(reference: int, frame_gap: int) -> int:
        costs = compute_link_costs(
            objects[np.array([reference, reference])], objects[daughters], motion_model, frame_gap
        )
        return daughters[costs.argmax()]

    if sizes[smaller] < MIN_RELATIVE_SIZE * min(sizes[larger], 1) or not _is_persistent(
        graph, objects, frames, smaller
    ):
        graph.remove_edge(mother, smaller)
    elif not _is_persistent(graph, objects, frames, larger):
        graph.remove_edge(mother, larger)
    elif (unmerged := _find_before_clump(graph, objects, frames, mother, motion_model.growth)) is not None:
        graph.remove_edge(mother, find_less_similar(unmerged, 2))
    elif dividing.all() or _is_mother_unchanged(graph, objects, frames, mother, motion_model):
        graph.remove_edge(mother, find_less_similar(mother, 1))
    elif dividing.any():
        graph.remove_edge(mother, daughters[dividing.argmin()])


def _link_track_ends(graph: _LineageGraph, objects: Ellipses, frames: np.ndarray) -> None:
    """Link a track end to a track start in the next frame, if they overlap or are too close to be a coincidence.

    This recovers cells that move or change far more than the others.
    """
    ends, starts = (np.flatnonzero(links[:, 0] < 0) for links in (graph.successors, graph.predecessors))
    area = np.prod(np.ptp(objects.centres[:, :2], axis=0) + 1)
    end_frames, start_frames = frames[ends], frames[starts]
    for frame in np.unique(start_frames).tolist():
        end_indices = ends[slice(*np.searchsorted(end_frames, [frame - 1, frame]))]
        start_indices = starts[slice(*np.searchsorted(start_frames, [frame, frame + 1]))]
        if not len(end_indices):
            continue
        partners = find_nearest(objects.centres[end_indices], objects.centres[start_indices], 1)[:, 0]
        is_mutual = find_nearest(objects.centres[start_indices], objects.centres[end_indices], 1)[
            partners, 0
        ] == np.arange(len(end_indices))
        before, after = objects[end_indices], objects[start_indices[partners]]
        distances = np.linalg.norm(after.centres - before.centres, axis=1)
        is_similar = (abs(np.log(after.sizes / before.sizes)) < -np.log(MIN_RELATIVE_SIZE)) & ~(
            before.truncated & after.truncated
        )
        is_close = np.pi * distances**2 * max(len(end_indices), len(start_indices)) < _MAX_CHANCE_PROBABILITY * area
        for index in np.flatnonzero(
            is_mutual & ((distances < np.maximum(before.radii, after.radii)) | (is_similar & is_close))
        ):
            graph.add_edge(end_indices[index], start_indices[partners[index]])


def resolve_predecessors(objects: Ellipses, frames: np.ndarray, transitions: Sequence[FrameTransition]) -> np.ndarray:
    """Return the index of each object's predecessor or mother, or -1. The centres must be drift-corrected."""
    graph = _LineageGraph(len(objects))
    for transition in transitions:
        sources, targets, _ = transition.events
        for side in (0, 1):
            graph.successors[sources[sources[:, side] >= 0, side]] = targets[sources[:, side] >= 0]
            graph.predecessors[targets[targets[:, side] >= 0, side]] = sources[targets[:, side] >= 0]
    for merged in np.flatnonzero(graph.predecessors[:, 1] >= 0).tolist():
        _resolve_merge(graph, objects, merged, transitions[frames[merged]].motion_model)
    mothers = np.flatnonzero(graph.successors[:, 1] >= 0).tolist()
    for mother in reversed(mothers):  # the validity of a division depends on the later ones
        min_cycle_frames = min(_MIN_CYCLE_FRACTION * len(objects) / len(mothers), _MIN_DAUGHTER_FRAMES)
        _prune_false_division(
            graph, objects, frames, mother, transitions[frames[mother]].motion_model, min_cycle_frames
        )
    _link_track_ends(graph, objects, frames)
    return graph.predecessors[:, 0]
