"""A grid of configs, numbered as `celldetection.Schedule` numbers them."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os.path import isfile
from pathlib import Path
from typing import Any, Self

from cpn.config.settings import (
    Config,
    apply_overrides,
    check_value,
    make_config,
    merge_options,
    reject_unknown_names,
    to_json_value,
)
from cpn.utils.errors import InputError, format_suggestion
from cpn.utils.files import get_bundled_directory, read_json, write_text

#: The options of each key.
Grid = dict[str, list[Any]]
MAX_SCHEDULE_BYTES = 4 * 2**20
MAX_SELECTED_CONFIGS = 100_000
MAX_EXTENDS_DEPTH = 32
#: Keys whose single value is a list, so that a flat list of several items is a mistake rather than several options.
_LIST_VALUED_KEYS = {
    "bg_fg_dists", "channels", "crop_size", "data", "image_mean", "image_std", "scheduler_milestones_as_fractions",
}  # fmt: skip


def _find_candidate_paths(name: str | Path) -> list[Path]:
    """Return the files that `name` may refer to: as specified, in ./schedules, and among cpn's shipped schedules."""
    return [
        path
        for path in (Path(name), Path("schedules") / name, get_bundled_directory("schedules") / name)
        if isfile(path)
    ]


def _format_missing_message(name: str | Path) -> str:
    shipped_names = sorted(path.name for path in get_bundled_directory("schedules").glob("*.json"))
    return (
        f"{name}: no such schedule file. cpn ships "
        f"{', '.join(shipped_names)}.{format_suggestion(str(name), shipped_names)}"
    )


def find_schedule(name: str | Path) -> Path:
    if not (candidate_paths := _find_candidate_paths(name)):
        raise InputError(_format_missing_message(name))
    return candidate_paths[0]


def _parse_options(key: str, value: Any, source: str) -> list[Any]:
    options = value if isinstance(value, list) else [value]
    if not options:
        raise InputError(f'{source}: "{key}" has no options. Specify at least one, or remove the key.')
    is_flat = not any(option is None or isinstance(option, list) for option in options)
    if key in _LIST_VALUED_KEYS and len(options) > 1 and is_flat:
        raise InputError(
            f'{source}: "{key}": {json.dumps(value)} means {len(options)} options, but one value of this key is '
            f'itself a list. Write "{key}": {json.dumps([value])}'
        )
    for option_number, option in enumerate(options, 1):
        check_value(key, option, f"{source}, option {option_number}" if len(options) > 1 else source)
    return list({json.dumps(option, sort_keys=True): option for option in options}.values())


def is_run_config(values: Mapping[str, Any]) -> bool:
    """Return whether `values` are those of a run's `config.json`, in which a list is one value.

    No valid schedule matches, because its `crop_size` cannot be a flat list of numbers.
    """
    crop_size = values.get("crop_size")
    is_flat = isinstance(crop_size, list) and [type(side) for side in crop_size] == [int, int]
    return is_flat and 2 * len(values) > len(Config.model_fields)


def _to_single_options(values: Mapping[str, Any]) -> Grid:
    """Make each of `values` the only option of its key. Omit a run's `max_minutes` once it has set `max_steps`."""
    has_timed_length = is_run_config(values) and values.get("max_steps") is not None
    return {key: [value] for key, value in values.items() if key != "max_minutes" or not has_timed_length}


def _read_schedule_file(path: Path) -> dict[str, Any]:
    content = read_json(path, MAX_SCHEDULE_BYTES)
    if not isinstance(content, dict):
        raise InputError(f'{path}: a schedule is one JSON object of options, such as {{"epochs": [10, 20]}}.')
    return _to_single_options(content) if is_run_config(content) else content


def _find_base_schedule(name: Any, source: str, chain: Sequence[Path]) -> Path:
    """Return the schedule file that "extends" names. `chain` lists the extending files, outermost first."""
    if isinstance(name, list) and len(name) == 1:
        name = name[0]
    if not isinstance(name, str):
        raise InputError(
            f'{source}: "extends" is {json.dumps(name)[:200]}, but must name one schedule, such as "cpu.json".'
        )
    candidate_paths = _find_candidate_paths(name)
    if chain and isfile(sibling_path := chain[-1].parent / name):
        candidate_paths.insert(0, sibling_path)
    if not candidate_paths:
        raise InputError(f'{source}: "extends": {_format_missing_message(name)}')
    # A file may extend a shipped schedule of its own name.
    base = next((path for path in candidate_paths if not (chain and path.samefile(chain[-1]))), candidate_paths[0])
    if any(map(base.samefile, chain)):
        cycle = " -> ".join(map(str, [*chain, base]))
        raise InputError(f'{source}: "extends" forms a cycle ({cycle}). Remove it from one of these files.')
    if len(chain) == MAX_EXTENDS_DEPTH:
        raise InputError(f"{source}: more than {MAX_EXTENDS_DEPTH} schedules extend each other. Merge some of them.")
    return base


def _resolve_extends(content: Mapping[str, Any], source: str, chain: Sequence[Path] = ()) -> Grid:
    """Return the options of `content`, merged over those of the schedule that it extends."""
    reject_unknown_names(content, [*Config.model_fields, "extends"], source)
    options = {key: _parse_options(key, value, source) for key, value in content.items() if key != "extends"}
    if "extends" not in content:
        return options
    base = _find_base_schedule(content["extends"], source, chain)
    return merge_options(_resolve_extends(_read_schedule_file(base), str(base), [*chain, base]), options)


class Schedule:
    """The cross product of each key's options: keys sorted by name, the last varying fastest, repeats dropped.

    A list gives several options and anything else one; in Python a tuple is one value, as in `crop_size=(64, 64)`.
    `extends` names a schedule file to build on. The grid is never built, so its size does not matter.
    """

    def __init__(self, options: Mapping[str, Any] | None = None, /, **keyword_options: Any) -> None:
        specified = {**(options or {}), **keyword_options}
        specified = {key: [value] if isinstance(value, tuple) else value for key, value in specified.items()}
        self.source = "schedule"
        self.options = _resolve_extends(to_json_value(specified, self.source), self.source)

    @classmethod
    def load(cls, name: str | Path) -> Self:
        path, schedule = find_schedule(name), cls()
        schedule.source = str(path)
        schedule.options = _resolve_extends(_read_schedule_file(path), schedule.source, [path])
        return schedule

    def save(self, path: str | Path) -> None:
        """Write the schedule as JSON. The file holds the inherited keys too, so it needs no other file."""
        lines = [f"  {json.dumps(key)}: {json.dumps(options)}" for key, options in self.options.items()]
        write_text(Path(path), "{\n" + ",\n".join(lines) + "\n}\n")

    @property
    def count(self) -> int:
        """The number of configs; unlike `len`, it has no upper limit."""
        return math.prod(len(options) for options in self.options.values())

    @property
    def varying(self) -> list[str]:
        return sorted(key for key, options in self.options.items() if len(options) > 1)

    def _check_config_id(self, config_id: int) -> None:
        if not 0 <= config_id < self.count:
            raise InputError(
                f"{self.source}: there is no config {config_id}; ids run from 0 to {self.count - 1}. "
                "`cpn schedule` lists them."
            )

    def values(self, config_id: int) -> dict[str, Any]:
        """Return the selected option of each key for `config_id`."""
        self._check_config_id(config_id)
        selected = {}
        for key in sorted(self.options, reverse=True):
            config_id, index = divmod(config_id, len(self.options[key]))
            selected[key] = self.options[key][index]
        return dict(sorted(selected.items()))

    def config(self, config_id: int, overrides: Iterable[str] = ()) -> Config:
        return make_config(apply_overrides(self.values(config_id), overrides), f"{self.source}, config {config_id}")

    def select(self, ids: str | None) -> list[int]:
        """Return the config ids that a string such as `0,3-5` specifies, or all ids for None."""
        spans = [(0, self.count - 1)] if ids is None else []
        for part in ids.split(",") if ids is not None else []:
            match = re.fullmatch(r"\s*([0-9]{1,30})(?:-([0-9]{1,30}))?\s*", part)
            if not match or int(match[2] or match[1]) < int(match[1]):
                raise InputError(f'-c {ids}: "{part}" is not an id or an ascending range. Write it like 0,3-5.')
            spans.append((int(match[1]), int(match[2] or match[1])))
            self._check_config_id(spans[-1][1])
        if sum(last - first + 1 for first, last in spans) > MAX_SELECTED_CONFIGS:
            raise InputError(
                f"{self.source}: more than {MAX_SELECTED_CONFIGS:,} configs are selected. Choose fewer with -c."
            )
        return sorted({config_id for first, last in spans for config_id in range(first, last + 1)})

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, config_id: int) -> Config:
        return self.config(config_id)

    def __iter__(self) -> Iterator[Config]:
        return map(self.config, range(self.count))


def resolve_single_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of one config, including those that it inherits through "extends"."""
    options = _resolve_extends(_to_single_options(to_json_value(dict(values), "config")), "config")
    if ambiguous_keys := [key for key, choices in options.items() if len(choices) > 1]:
        raise InputError(
            f"config: {values['extends']} has several options for {', '.join(ambiguous_keys)}. Set each of these "
            "keys, or select a config with cpn.Schedule."
        )
    return {key: choices[0] for key, choices in options.items()}
