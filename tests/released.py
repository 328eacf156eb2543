"""Access to the fixtures of released commits, and extraction of the documented interface of the imported cpn.

The interface consists of the command-line flags, schedule keys, prediction options and the Python names that
docs/python.md documents. All other names may change. Running this module (`make surface`) rewrites
`release/current.txt`.
"""

import argparse
import inspect
import io
import json
import os
import pkgutil
import shutil
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import cpn
from cpn.cli.main import main
from cpn.distributed import signals
from cpn.measurement.options import Options

#: Has a subdirectory for each released commit; `release/make_fixtures.py` describes its contents.
RELEASE_DIRECTORY = Path(__file__).parent / "release"
CURRENT_SURFACE_PATH = RELEASE_DIRECTORY / "current.txt"
COMMITS = ("89b3b2c", "0ef0532", "7fa2676")
#: Other tests use the small models and runs of the first two releases.
FIXTURES_89B3B2C = RELEASE_DIRECTORY / "89b3b2c" / "fixtures"
FIXTURES_0EF0532 = RELEASE_DIRECTORY / "0ef0532" / "fixtures"
#: The directory that absolute paths inside the fixtures refer to.
RECORDED_DIRECTORY = "/data/release"
#: The modification time of every fixture, in seconds. Output records store it, and git does not preserve it.
RECORDED_MTIME = 1_700_000_000
FORMATS = "tiff,h5,rois,geojson,csv,zarr"
#: `Predictor` options whose labels are stored in `variants/`.
VARIANTS = {
    "tiles": {"tile": 64, "overlap": 32},
    "tta": {"tta": True},
    "scaled": {"scale": 1.25},
    "limits": {"min_area": 150, "region": [20, 10, 120, 100]},
}
#: Documented callables. Their parameters are frozen too, because the manual refers to `help()` for them.
DOCUMENTED_CALLABLES = (
    "cpn.Prediction.overlay",
    "cpn.Prediction.save",
    "cpn.Predictor",
    "cpn.Predictor.__call__",
    "cpn.Predictor.run",
    "cpn.Schedule",
    "cpn.Schedule.load",
    "cpn.Schedule.save",
    "cpn.data.synthetic.synthetic_cells",
    "cpn.evaluate",
    "cpn.export",
    "cpn.measure",
    "cpn.train",
)
#: Documented classes, with their documented attributes.
DOCUMENTED_CLASSES = {
    "cpn.Config": [],
    "cpn.InputError": [],
    "cpn.Prediction": [
        *("labels", "table", "tracks", "parents", "regions", "contours", "scores", "classes", "uncertainty"),
        *("choices", "warnings", "scale", "class_names", "thresholds", "summary"),
    ],
    "cpn.Run": ["folder", "best_f1", "test_f1"],
    "cpn.RunError": [],
    "cpn.Stopped": [],
    "cpn.Summary": ["failed"],
}


def get_fixture_directory(commit):
    return RELEASE_DIRECTORY / commit / "fixtures"


def find_commits_with(relative_path):
    """Return the commits whose fixtures include `relative_path`."""
    return [commit for commit in COMMITS if (get_fixture_directory(commit) / relative_path).exists()]


def read_json(path):
    return json.loads(Path(path).read_text())


def set_recorded_mtimes(directory):
    for path in directory.rglob("*"):
        os.utime(path, (RECORDED_MTIME, RECORDED_MTIME))


def copy_fixtures(directory, fixture_directory=FIXTURES_89B3B2C):
    """Copy the fixtures to `directory` as if the release had written them there, and return `directory`."""
    shutil.copytree(fixture_directory, directory, dirs_exist_ok=True)
    for pattern in ("*.json", "*.log", "predictor.pickle"):
        for path in directory.rglob(pattern):
            if path.name != "provenance.json":  # its checksum is recorded
                path.write_bytes(path.read_bytes().replace(RECORDED_DIRECTORY.encode(), bytes(directory)))
    set_recorded_mtimes(directory)
    return directory


def run_command(*arguments):
    """Run a `cpn` command in this process and return its standard output."""
    with redirect_stdout(io.StringIO()) as stdout, signals.defer_signals():
        assert main([str(argument) for argument in arguments]) == 0, stdout.getvalue()
    return stdout.getvalue()


def list_key_paths(value, prefix=""):
    """Return the dotted paths of all keys in nested dicts. Of a list, only the first item is visited."""
    if isinstance(value, list) and value:
        return list_key_paths(value[0], prefix)
    if not isinstance(value, dict):
        return []
    return [path for key, item in value.items() for path in (prefix + key, *list_key_paths(item, f"{prefix}{key}."))]


def _to_json_value(value):
    return json.loads(json.dumps(value, default=str))


def _get_parser_actions(*command):
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        run_command(*command, "--help")
    return print_help.call_args.args[0]._actions


def _get_flag_defaults(command):
    """Return the default of each flag and positional argument. None, False and [] all mean unset, and become None."""
    defaults, positional_count = {}, 0
    for action in _get_parser_actions(command):
        is_unset = action.default is False or action.default in (None, [], argparse.SUPPRESS)
        positional_count += not action.option_strings
        for name in action.option_strings or [f"positional {positional_count}"]:
            defaults[name] = None if is_unset else _to_json_value(action.default)
            defaults |= {f"{name} {choice}": True for choice in action.choices or ()}
    return defaults


def _get_parameter_defaults(function):
    """Return the default of each keyword-only parameter, and [index, default] of each positional one."""
    defaults = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            defaults[parameter.kind.description] = True
        elif parameter.name != "self":
            default = "required" if parameter.default is parameter.empty else _to_json_value(parameter.default)
            defaults[parameter.name] = default if parameter.kind is parameter.KEYWORD_ONLY else [index, default]
    return defaults


def _get_attribute_presence(cls, names):
    return {name: hasattr(cls, name) or name in getattr(cls, "__dataclass_fields__", ()) for name in names}


def get_surface():
    """Return the documented interface as {section: {name: default}}."""
    commands = next(action.choices for action in _get_parser_actions() if action.choices)
    return {
        **{f"cpn {command}": _get_flag_defaults(command) for command in commands},
        **{name: _get_parameter_defaults(pkgutil.resolve_name(name)) for name in DOCUMENTED_CALLABLES},
        "classes": {
            name: _get_attribute_presence(pkgutil.resolve_name(name), attributes)
            for name, attributes in DOCUMENTED_CLASSES.items()
        },
        "schedule keys": cpn.Config().model_dump(mode="json"),
        "prediction options": Options().model_dump(mode="json"),
    }


def get_schedule_settings(name):
    """Return the non-default settings of each config of the shipped schedule `name`, ordered by config id."""
    defaults = cpn.Config().model_dump(mode="json")
    configs = json.loads(run_command("schedule", name, "--json"))
    return [{key: value for key, value in config.items() if value != defaults[key]} for config in configs]


def get_report_keys():
    """Return the JSON keys and CSV columns that commands print for the fixtures in the working directory."""
    evaluation = run_command("evaluate", "--truth", "results", "--pred", "results", "--json")
    return {
        "check --json": list(json.loads(run_command("check", "inputs", "--json"))),
        "check FILE --json": list(json.loads(run_command("check", "images/field.tif", "--json"))),
        "evaluate --json": list_key_paths(json.loads(evaluation)),
        "runs --csv": run_command("runs", "run", "--csv").splitlines()[0].split(","),
    }


def format_surface():
    """Return the documented interface as sorted lines, one per entry."""
    lines = [
        f"{section}: {name} = {json.dumps(value)}\n"
        for section, entries in get_surface().items()
        for name, value in entries.items()
    ]
    return "".join(sorted(lines))


if __name__ == "__main__":
    CURRENT_SURFACE_PATH.write_text(format_surface())
