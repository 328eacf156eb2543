"""Generation and submission of Slurm batch scripts."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cpn.utils.errors import InputError
from cpn.utils.files import check_path, get_bundled_directory

#: Slurm's default MaxArraySize allows task ids up to this.
_MAX_TASK_ID = 1000


@dataclass(frozen=True)
class SlurmResources:
    nodes: int = 1
    #: GPUs per node; None means one, unless the cluster has no GPUs.
    gpus: int | None = None
    #: Tasks per node; None means one per GPU.
    tasks: int | None = None
    cpus: int | None = None
    time: str = "12:00:00"
    #: Further sbatch options, each as `--name=value` or `--flag`.
    options: tuple[str, ...] = ()
    #: The site file; None is ./slurm/site.sh, else the one that ships with cpn.
    site: Path | None = None

    @property
    def rank_count(self) -> int:
        return self.nodes * (self.tasks or self.gpus or 1)

    @property
    def cpus_per_task(self) -> int:
        """The cores per rank. The default requires `resolve_gpus`."""
        return self.cpus or (8 if self.gpus else 4)

    def resolve_gpus(self) -> "SlurmResources":
        """Return these resources with the default of `gpus` applied, which may query the cluster."""
        return self if self.gpus is not None else replace(self, gpus=1 if _cluster_has_gpus() else 0)

    def find_site_file(self) -> Path:
        bundled_path = get_bundled_directory("slurm") / "site.sh"
        if self.site is not None and not self.site.is_file():
            check_path(self.site)
            raise InputError(f"{self.site}: no such site file. Copy {bundled_path} and edit it.")
        candidates = self.site, Path("slurm/site.sh"), bundled_path
        return next(path for path in candidates if path and path.is_file()).absolute()


def parse_time_limit(time: str) -> int:
    """Return the seconds of a Slurm time limit."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time)
    if not match:
        raise InputError(f"--time {time}: expected minutes, HH:MM:SS or D-HH:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _cluster_has_gpus() -> bool:
    try:
        result = subprocess.run(["sinfo", "-h", "-o", "%G"], capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return True
    return "gpu" in result.stdout


def _format_directive(option: str) -> str:
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", name) or not value.isprintable() or '"' in value or "\\" in value:
        raise InputError(
            f"{option!r} cannot be passed to sbatch. Write --name=value, without line breaks, backslashes or double "
            "quotes."
        )
    return f"#SBATCH {name}{equals}" + (value if re.fullmatch(r"[\w@%:,./+-]*", value) else f'"{value}"')


def _format_ranges(ids: Sequence[int]) -> str:
    id_set = set(ids)
    spans = zip([i for i in ids if i - 1 not in id_set], [i for i in ids if i + 1 not in id_set], strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def build_script(
    name: str,
    log_directory: Path,
    resources: SlurmResources,
    command: str,
    ids: Sequence[int] = (),
    max_concurrent: int | None = None,
) -> str:
    """Return the text of a batch script.

    `command` is the arguments of cpn, quoted for the shell. With `ids` the job is an array over `$id`.
    """
    resources = resources.resolve_gpus()
    ids_are_task_ids = not ids or max(ids) <= _MAX_TASK_ID
    options = [
        f"--job-name={name}",
        f"--output={str(log_directory.absolute()).replace('%', '%%')}/slurm-{'%A_%a' if ids else '%j'}.out",
        f"--nodes={resources.nodes}",
        f"--ntasks-per-node={resources.tasks or resources.gpus or 1}",
        f"--cpus-per-task={resources.cpus_per_task}",
        f"--time={resources.time}",
        f"--signal=B:USR1@{min(300, parse_time_limit(resources.time) // 4) or 300}",
        "--requeue",
        "--open-mode=append",
    ]
    if resources.gpus:
        options.append(f"--gres=gpu:{resources.gpus}")
    if ids:
        tasks = _format_ranges(ids if ids_are_task_ids else range(len(ids)))
        options.append(f"--array={tasks}%{max_concurrent}" if max_concurrent else f"--array={tasks}")
    options += resources.options
    lines = ["#!/bin/bash", *map(_format_directive, options), "", f"export CPN_PYTHON={shlex.quote(sys.executable)}"]
    script_directory = get_bundled_directory("slurm")
    root = script_directory.parent
    if root.name != "cpn" or (root / "train.py").exists():  # a source checkout, which may not be installed
        lines.append(f'export PYTHONPATH={shlex.quote(str(root))}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    lines += [f"cd {shlex.quote(os.getcwd())} || exit 1", f"source {shlex.quote(str(resources.find_site_file()))}", ""]
    lines.append((script_directory / "launch.sh").read_text())
    if ids and ids_are_task_ids:
        lines.append("id=$SLURM_ARRAY_TASK_ID")
    elif ids:
        lines += [f"ids=({' '.join(map(str, ids))})", "id=${ids[SLURM_ARRAY_TASK_ID]}"]
    return "\n".join([*lines, f"cpn_run {command}", ""])


def submit_job(path: Path, resources: SlurmResources, after_job_id: str | None = None) -> str:
    """Submit the script `path` and return the job id. The job starts once `after_job_id` has succeeded."""
    # Options on sbatch's command line override the site's SBATCH_* variables, which override the script's directives.
    options = list(resources.options)
    if after_job_id:
        options += [f"--dependency=afterok:{after_job_id}", "--kill-on-invalid-dep=yes"]
    command = [
        "bash",
        "-c",
        'source "$1" >&2; shift; exec sbatch --parsable "$@"',
        "-",
        str(resources.find_site_file()),
    ]
    result = subprocess.run(
        [*command, *options, str(path.absolute())], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if result.returncode and not shutil.which("sbatch"):
        raise InputError(f"sbatch is not on the PATH. Submit from a login node; the script is {path}.")
    if result.returncode:
        raise InputError(
            f"sbatch rejected {path}: {result.stderr.strip()}\nCorrect the options, or {resources.find_site_file()}."
        )
    return result.stdout.strip().partition(";")[0]
