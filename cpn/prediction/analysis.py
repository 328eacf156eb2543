"""The options `derive`, `classify` and `group_by` for opened images and for results in memory."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cpn.config.keys import ReadOptions
from cpn.distributed.context import Context
from cpn.io.annotations.supplied_labels import SuppliedLabels, open_supplied_labels
from cpn.io.filenames import get_stem
from cpn.io.images.stack import Stack, open_stack
from cpn.measurement.analysis.groups import (
    REGION_COLUMN,
    ImageData,
    build_class_counts,
    check_group_columns,
    summarise_groups,
)
from cpn.measurement.analysis.rules import Rules, has_original_classes
from cpn.measurement.image_rows import build_extra_image_rows, build_image_rows
from cpn.measurement.options import Options
from cpn.measurement.result import AnalysedTable, Result
from cpn.measurement.tables import Table, round_significant, select_numeric_columns
from cpn.prediction.segment import PredictionInput
from cpn.prediction.segmenter import Segmenter
from cpn.transforms.channels import is_photograph

#: The columns of images.csv that a job adds to those of a result, with a model and with existing labels.
_MODEL_COLUMNS = ("channels", "channels_from", "polarity", "scale", "scale_from", "image", "source", "warnings")
_LABEL_COLUMNS = ("labels", "scale", "image", "source", "warnings")
_PROBE_SIZE = 32


def _get_layout(opened_input: PredictionInput) -> tuple[Any, ...]:
    """Return a key that is equal for images whose tables have the same columns."""
    stack, calibration = opened_input.stack, opened_input.stack.calibration
    spacings = calibration.pixel_size, calibration.z_step, calibration.frame_interval
    return (
        *(stack.channel_count, stack.channel_names, stack.is_rgb, tuple(opened_input.columns)),
        *(spacing is None for spacing in spacings),
        any(isinstance(item, SuppliedLabels) and item.regions for item in (opened_input.mask, opened_input.parents)),
    )


def _measure_probe(opened_input: PredictionInput, options: Options, has_stains: bool, has_nuclei: bool) -> Result:
    """Measure a small synthetic image with the metadata of `opened_input`, which gives a table of the same columns."""
    stack, axes = opened_input.stack, options.kept_axes
    labels = np.zeros((1,) * len(axes) + (_PROBE_SIZE, _PROBE_SIZE), np.int32)
    labels[..., 12:20, 12:20] = 1
    noise = np.random.default_rng(0).integers(0, 8, (*labels.shape, stack.channel_count), np.uint8)
    pixels = np.where((labels[..., None] > 0) == has_stains, 20, 230).astype(np.uint8) + noise
    planes = open_stack(pixels, ReadOptions(axes=axes + "YXC")).planes
    raw = replace(planes.raw, calibration=stack.calibration, channel_names=stack.channel_names, alpha=None)
    probe = Stack(replace(planes, raw=raw))
    options = Options(z=options.z, t=options.t, ring=options.convert_to_pixels(stack).ring)
    parents = opened_input.parents and open_supplied_labels(labels, probe, options, bool(axes), "parents")
    return replace(opened_input, stack=probe, mask=None, parents=parents).measure(
        labels, options, Context(), nuclei=labels if has_nuclei else None
    )


def check_columns(
    opened_inputs: Iterable[PredictionInput],
    options: Options,
    segmenter: Segmenter | None,
    has_nuclear_labels: bool = False,
) -> None:
    """Raise `InputError` if the options name a column that the tables of `opened_inputs` will not have.

    Nothing is segmented. `segmenter` is None for existing labels, which may come with nuclei.
    """
    rules, inputs_by_layout = Rules.parse(options.derive, options.classify), defaultdict(list)
    for opened_input in opened_inputs:
        inputs_by_layout[_get_layout(opened_input)].append(opened_input)
    group_columns: set[str] = set()
    reads_stains = any("od" in name.split("_") for name in rules.input_columns)
    for layout, inputs in inputs_by_layout.items():
        has_stains = not reads_stains or any(is_photograph(opened_input.stack) for opened_input in inputs)
        segments_nuclei = segmenter is not None and segmenter.nuclei_per_cell != "off" and layout[0] > 1
        probe = _measure_probe(inputs[0], options, has_stains, segments_nuclei or has_nuclear_labels)
        table = probe.table | ({REGION_COLUMN: np.zeros(0, object)} if layout[-1] else {})
        if segmenter is None or segmenter.metadata.class_names:
            table["class_name"] = np.zeros(0, object)
        rules.check_columns(table, inputs[0].stack.path.name)
        group_columns |= {*_build_complete_rows(probe, "")[0], *(_MODEL_COLUMNS if segmenter else _LABEL_COLUMNS)}
        group_columns |= {REGION_COLUMN} & table.keys() | {f"count_{name}" for name in rules.class_names}
    if inputs_by_layout:
        check_group_columns(options.group_by, group_columns)


def _build_complete_rows(result: Result, name: str) -> list[dict[str, Any]]:
    columns: dict[str, Any] = {"image": name, "source": str(result.stack.path), "warnings": list(dict(result.warnings))}
    columns |= result.network_input.to_columns(result.stack) if result.network_input else {}
    rows = zip(build_image_rows(result), build_extra_image_rows(result), strict=True)
    return [row | columns | result.columns | extra_row for row, extra_row in rows]


def read_table_as_written(table: Table, names: Collection[str]) -> list[Table]:
    """Return `id` and the columns `names` with the precision of the CSV, so that both give the same classes."""
    columns = {name: table[name] for name in ("id", *names) if name in table}
    return [{name: round_significant(v) if v.dtype.kind == "f" else v for name, v in columns.items()}]


def apply_rules(table: Table, rules: Rules) -> Table:
    """Return `table` with the derived columns and the classes of `rules`, whose thresholds must be set."""
    inputs = read_table_as_written(table, rules.input_columns)[0]
    return table | rules.compute_columns(inputs, has_original_classes(table))


def analyse_results(results: Sequence[Result], options: Options) -> tuple[Rules, Table | None]:
    """Set the `analysed_table` of the `results` of one experiment. Return the rules, and the summary by group."""
    rules = Rules.parse(options.derive, options.classify)
    for result in results:
        rules.warn_about_missing_columns(result.table, result.stack.path.name)
    readers = [partial(read_table_as_written, result.table) for result in results]
    rules.warn_about_unmatched_text(readers)
    rules = rules.estimate_thresholds(readers)
    stems, images = [get_stem(str(result.stack.path)) for result in results], []
    for index, result in enumerate(results):
        table = apply_rules(result.table, rules)
        rows = _build_complete_rows(
            result, stems[index] if len(set(stems)) == len(stems) else f"{stems[index]} {index}"
        )
        if rules.classes:
            rows = [row | counts for row, counts in zip(rows, build_class_counts(table, rows, rules), strict=True)]
        result.analysed_table = AnalysedTable(table, rules.class_names)
        region_names = list(dict.fromkeys(result.region_table[REGION_COLUMN])) if result.regions else []
        numeric_columns = [name for name in select_numeric_columns(table) if name not in result.columns]
        images.append(ImageData(rows, region_names, numeric_columns, partial(read_table_as_written, table)))
    return rules, summarise_groups(images, options.group_by, rules) if options.group_by else None
