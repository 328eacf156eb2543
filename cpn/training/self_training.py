"""Self-training: each generation labels the unlabelled images for the next."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cpn.config.settings import Config, make_config
from cpn.distributed.communicator import get_communicator
from cpn.io import filenames
from cpn.io.images.stack import open_image
from cpn.io.output_directory import OutputDirectory
from cpn.io.pairing import find_images
from cpn.training.api import run_training
from cpn.training.job import Run, TrainingJob
from cpn.training.run_directory import RECORD_FILE_NAME, validate_run_name
from cpn.transforms.normalisation import get_read_options
from cpn.utils.errors import InputError, format_list
from cpn.utils.files import check_path

log = logging.getLogger(__name__)
#: The subdirectory of a teacher's run directory that holds its pseudo-labels.
PSEUDO_LABEL_DIRECTORY = "pseudo_labels"


class PseudoLabelDiff(NamedTuple):
    #: Images that have no labels in the directory.
    unlabelled_images: list[str]
    #: Label files in the directory that belong to none of the images.
    stale_labels: list[Path]


def compare_pseudo_labels(directory: Path, files: Sequence[str]) -> PseudoLabelDiff:
    """Compare a directory of pseudo-labels with the unlabelled `files`. Images are matched by content, not path."""
    if not directory.is_dir():
        check_path(directory)
        return PseudoLabelDiff(list(files), [])
    by_name = defaultdict(list)
    for file in files:
        by_name[os.path.basename(file)].append(file)
    labelled: set[str] = set()
    labels: set[Path] = set()
    for record in OutputDirectory(directory, "predict").load_records().values():
        candidates = by_name[os.path.basename(record.sources[0])] if record.sources else []
        existing_paths = [directory / name for name in record.files if (directory / name).exists()]
        for file in candidates:
            if existing_paths and record.matches_source(file, verify_content=os.path.isdir(file)):
                labelled.update(os.path.join(os.path.dirname(file), os.path.basename(s)) for s in record.sources)
                labels.update(existing_paths)
    stored = map(Path, filenames.DirectoryListing(directory).list_files(filenames.H5_SUFFIXES))
    return PseudoLabelDiff(
        [file for file in files if file not in labelled], [path for path in stored if path not in labels]
    )


def _is_usable(file: str, config: Config) -> bool:
    """Return False for an image that `skip_bad_files` leaves without labels."""
    if not config.skip_bad_files:
        return True
    try:
        open_image(Path(file), get_read_options(config), config.in_channels).sample_pixels()
    except InputError:
        return False
    return True


def _get_generation_directory(job: TrainingJob, generation_index: int) -> Path:
    return job.output_path / validate_run_name(f"{job.name}-gen{generation_index}")


def build_generation_job(job: TrainingJob, generation_index: int) -> TrainingJob:
    """Return the job of a generation. Generations after 0 also train on the pseudo-labels of the previous one."""
    assert job.config is not None
    if job.config.pseudo_labels is not None:
        raise InputError('Self-training sets "pseudo_labels" itself. Remove that key.')
    values: dict[str, Any] = job.config.dump_explicit()
    if generation_index:
        values["pseudo_labels"] = str(
            (_get_generation_directory(job, generation_index - 1) / PSEUDO_LABEL_DIRECTORY).absolute()
        )
    return replace(job, config=make_config(values), name=_get_generation_directory(job, generation_index).name)


def _write_pseudo_labels(teacher: Path, unlabelled: list[str], job: TrainingJob, overwrite: bool) -> None:
    from cpn.prediction.predictor import Predictor

    assert job.config is not None
    options: dict[str, Any] = job.config.model_dump(include={"series", "level", "pattern"}) | {"overwrite": overwrite}
    summary = Predictor(teacher, job.device, **options).run(unlabelled, teacher / PSEUDO_LABEL_DIRECTORY, ["h5"])
    log.info("Labelled %d images with %s; %d were already done.", len(summary.done), teacher.name, len(summary.skipped))
    with get_communicator().synchronize_errors():
        if summary.failed and not job.config.skip_bad_files:
            raise InputError(
                "Unlabelled images cannot be read. Fix them, or set "
                f'"skip_bad_files":{format_list(list(summary.failed.values()))}'
            )


def _has_started(job: TrainingJob, generation_index: int) -> bool:
    return (_get_generation_directory(job, generation_index) / RECORD_FILE_NAME).exists()


def check_pseudo_labels(job: TrainingJob, unlabelled: list[str], generations: int, overwrite: bool) -> None:
    """Check before training that existing pseudo-labels belong to the images in `unlabelled`.

    With `overwrite`, other labels are removed, unless a student has trained on them.
    """
    assert job.config is not None
    files = find_images(unlabelled, job.output_path)[0]
    stale_labels: list[Path] = []
    for generation_index in range(1, generations):
        has_started = _has_started(job, generation_index)
        diff = compare_pseudo_labels(
            _get_generation_directory(job, generation_index - 1) / PSEUDO_LABEL_DIRECTORY, files
        )
        added_images = [file for file in diff.unlabelled_images if has_started and _is_usable(file, job.config)]
        if has_started and (diff.stale_labels or added_images):
            differences = [f"{file} (has no pseudo-labels)" for file in added_images]
            differences += [f"{path} (belongs to another image)" for path in diff.stale_labels]
            raise InputError(
                f"{_get_generation_directory(job, generation_index)}: was started with other unlabelled images than "
                f"-u specifies. Restore them, or start a new run with another --name:{format_list(differences)}"
            )
        stale_labels += diff.stale_labels
    if stale_labels and not overwrite:
        raise InputError(
            "These pseudo-labels belong to other images than -u specifies, and would be trained on too. Pass the "
            f"earlier -u, use another --name, or add --overwrite to remove them:{format_list(stale_labels)}"
        )
    if inputs := set(map(os.path.realpath, files)) & set(map(os.path.realpath, stale_labels)):
        raise InputError(f"-u specifies pseudo-labels, but expects images:{format_list(sorted(inputs))}")
    for path in stale_labels:
        path.unlink()


def self_train(job: TrainingJob, unlabelled: list[str], generations: int, overwrite: bool = False) -> list[Run]:
    """Train all generations. Finished steps are skipped, so calling this again resumes."""
    get_communicator().run_on_rank_zero(lambda: check_pseudo_labels(job, unlabelled, generations, overwrite))
    runs: list[Run] = []
    for generation_index in range(generations):
        # Once a student has started, its pseudo-labels must not change.
        if generation_index and not get_communicator().run_on_rank_zero(partial(_has_started, job, generation_index)):
            _write_pseudo_labels(_get_generation_directory(job, generation_index - 1), unlabelled, job, overwrite)
        log.info("Generation %d", generation_index)
        runs.append(run_training(build_generation_job(job, generation_index)))
    return runs
