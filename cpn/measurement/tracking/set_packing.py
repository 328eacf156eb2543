"""Selection of the events with the maximum total gain, such that each object takes part in at most one."""

import numpy as np

from cpn.ops.jit import jit

#: The dense simplex method needs quadratic time and memory. With more objects than this, HiGHS is faster.
_MAX_DENSE_OBJECT_COUNT = 800
_TOLERANCE = 1e-9
#: Limits the time for finding dominant events. Each round can reveal further ones.
_MAX_REDUCTION_ROUNDS = 8
#: Each object's capacity of 1 is raised by one of these, so that the simplex method cannot cycle.
_PERTURBATIONS = np.random.default_rng(0).uniform(0, 1e-6, _MAX_DENSE_OBJECT_COUNT)


@jit(error_model="numpy")
def _run_simplex(
    members: np.ndarray, gains: np.ndarray, inverse: np.ndarray, values: np.ndarray, basis: np.ndarray
) -> None:
    """Run the revised simplex method for M objects, in place. The padding -1 selects a last column of zeros.

    `basis` holds M events, `values` their fractions, and `inverse` is the M x (M + 1) inverse of the basis.
    """
    duals, column = np.zeros(len(basis) + 1), np.zeros(len(basis))
    while True:
        entering, max_profit = -1, _TOLERANCE
        for event in range(len(gains)):
            profit = gains[event]
            for slot in range(4):
                profit -= duals[members[event, slot]]
            if profit > max_profit:
                entering, max_profit = event, profit
        if entering < 0:
            return
        leaving, step = -1, np.inf
        for row in range(len(basis)):
            column[row] = 0
            for slot in range(4):
                column[row] += inverse[row, members[entering, slot]]
            if column[row] > _TOLERANCE and values[row] < step * column[row]:
                leaving, step = row, values[row] / column[row]
        for i in range(len(basis)):
            inverse[leaving, i] /= column[leaving]
            duals[i] += max_profit * inverse[leaving, i]
        for row in range(len(basis)):
            if row != leaving and abs(column[row]) > _TOLERANCE:
                values[row] -= step * column[row]
                for i in range(len(basis)):
                    inverse[row, i] -= column[row] * inverse[leaving, i]
        basis[leaving], values[leaving] = entering, step


def _solve_dense(members: np.ndarray, gains: np.ndarray, object_count: int) -> np.ndarray:
    """Return the fraction of each event in the linear programme's solution, without SciPy's 3 ms of overhead."""
    slack_members = np.full((object_count, 4), -1)
    slack_members[:, 0] = basis = np.arange(object_count)
    values = 1 + _PERTURBATIONS[:object_count]
    all_gains = np.concatenate([np.zeros(object_count), gains])
    inverse, fractions = np.eye(object_count, object_count + 1), np.zeros(len(all_gains))
    _run_simplex(np.concatenate([slack_members, members]), all_gains, inverse, values, basis)
    fractions[basis] = values
    return fractions[object_count:]


def _solve_sparse(members: np.ndarray, gains: np.ndarray, object_count: int) -> np.ndarray:
    from scipy.optimize import linprog
    from scipy.sparse import coo_array

    events, slots = np.nonzero(members >= 0)
    incidence = coo_array((np.ones(len(events)), (members[events, slots], events)), shape=(object_count, len(gains)))
    return linprog(-gains, incidence, np.ones(object_count), method="highs-ds", options={"presolve": False}).x


@jit
def _select_greedily(members: np.ndarray, order: np.ndarray, selected: np.ndarray, is_used: np.ndarray) -> None:
    """Select each event in `order` whose members are unused. The last entry of `is_used` belongs to the padding."""
    for event in order:
        is_used[-1], is_free = False, True
        for slot in range(4):
            is_free = is_free and not is_used[members[event, slot]]
        if is_free:
            selected[event] = True
            for slot in range(4):
                is_used[members[event, slot]] = True


@jit
def _select_dominant(
    members: np.ndarray, gains: np.ndarray, selected: np.ndarray, is_open: np.ndarray, is_used: np.ndarray
) -> None:
    """Select each event whose gain exceeds the sum of its members' best alternatives, since every optimum contains it.

    Clear `is_open` for the events that have a used member. The last entry of `is_used` belongs to the padding.
    """
    for _ in range(_MAX_REDUCTION_ROUNDS):
        best_gains, second_gains, has_progress = np.zeros(len(is_used)), np.zeros(len(is_used)), False
        for event in range(len(gains)):
            for slot in range(4 * is_open[event]):
                member = members[event, slot]
                second_gains[member] = max(second_gains[member], min(best_gains[member], gains[event]))
                best_gains[member] = max(best_gains[member], gains[event])
        best_gains[-1] = second_gains[-1] = 0
        for event in range(len(gains)):
            margin = gains[event] * is_open[event]
            for slot in range(4 * is_open[event]):
                member = members[event, slot]
                margin -= second_gains[member] if best_gains[member] == gains[event] else best_gains[member]
            if margin > _TOLERANCE:
                selected[event] = has_progress = True
                for slot in range(4):
                    is_used[members[event, slot]] = True
        if not has_progress:
            return
        is_used[-1] = False
        for event in range(len(gains)):
            for slot in range(4):
                is_open[event] &= not is_used[members[event, slot]]


def solve_set_packing(members: np.ndarray, gains: np.ndarray, object_count: int) -> np.ndarray:
    """Return the mask of the selected events, given their K x 4 `members`, padded with -1, and their positive `gains`.

    The linear programme nearly always has an integer solution; otherwise it is rounded greedily.
    """
    selected, is_open, is_used = np.zeros(len(gains), bool), np.ones(len(gains), bool), np.zeros(object_count + 1, bool)
    _select_dominant(members, gains, selected, is_open, is_used)
    if len(events := is_open.nonzero()[0]):
        open_indices = (~is_used).cumsum() - 1
        open_count, open_indices[-1] = int(open_indices[-1]), -1
        solve = _solve_dense if open_count <= _MAX_DENSE_OBJECT_COUNT else _solve_sparse
        fractions = solve(open_indices[members[events]], gains[events], open_count)
        _select_greedily(members, events[np.lexsort((-gains[events], -fractions.round(3)))], selected, is_used)
    return selected
