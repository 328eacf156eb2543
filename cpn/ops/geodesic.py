"""Assignment of pixels to the seed with the cheapest path to them."""

import heapq

import numpy as np

from cpn.ops.jit import jit


@jit
def _propagate_seeds(
    labels: np.ndarray, domains: np.ndarray, costs: np.ndarray, distances: np.ndarray, starts: np.ndarray
) -> None:
    """Run Dijkstra's algorithm from the flat indices `starts`, and write each pixel's seed to `labels`."""
    height, width = labels.shape
    queue = [(0.0, start) for start in starts]
    while queue:
        distance, index = heapq.heappop(queue)
        y, x = divmod(index, width)
        if distance > distances[y, x]:
            continue
        for v in range(max(y - 1, 0), min(y + 2, height)):
            for u in range(max(x - 1, 0), min(x + 2, width)):
                if domains[v, u] != domains[y, x]:
                    continue
                total = distance + costs[v, u] * (1.0 if v == y or u == x else 2**0.5)
                if total < distances[v, u]:
                    distances[v, u], labels[v, u] = total, labels[y, x]
                    heapq.heappush(queue, (total, v * width + u))


def propagate_seeds(seeds: np.ndarray, domains: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Label each pixel with the id in `seeds` that has the cheapest path to it, or 0 if none has a path.

    All arrays are H x W. A path stays within one non-zero value of `domains`, and `costs` is its positive cost per unit
    of length.
    """
    labels = np.where(domains != 0, seeds, 0).astype(np.int32)
    distances = np.where(labels > 0, 0.0, np.inf)
    _propagate_seeds(labels, domains.astype(np.int32), costs.astype(np.float32), distances, np.flatnonzero(labels))
    return labels
