from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from cpn.cli import doctor_checks
from cpn.cli.doctor_checks import Diagnosis
from cpn.distributed import lock
from cpn.distributed.communicator import get_communicator


def acquire_unconditionally(lease):
    Path(lease.lock_file).touch()
    return True


def run_directory_check(output, rank_without_access=None, has_locks=True):
    world, diagnosis = get_communicator(), Diagnosis()
    with (
        patch.object(doctor_checks, "_wait_for_path", lambda _: False)
        if world.rank == rank_without_access
        else nullcontext(),
        patch.object(lock, "_acquire_lease", acquire_unconditionally) if not has_locks else nullcontext(),
    ):
        doctor_checks.check_output_directory(world, output, diagnosis)
    return diagnosis.output["shared"], diagnosis.output["lockable"], diagnosis.problems


def test_directory_must_be_visible_and_lockable_on_all_ranks(ranks, tmp_path):
    assert ranks(2).run(run_directory_check, tmp_path) == [(True, True, [])] * 2
    shared, _, (problem,) = ranks(2).run(run_directory_check, tmp_path, rank_without_access=1)[0]
    assert not shared and "ranks [1] do not see" in problem
    _, lockable, (problem,) = ranks(2).run(run_directory_check, tmp_path, has_locks=False)[0]
    assert not lockable and "second job" in problem
    assert not list(tmp_path.iterdir())
