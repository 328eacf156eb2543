"""`cpn runs`: compare training runs in a table."""

import argparse
import json
import sys
import textwrap
from pathlib import Path
from typing import Any

from cpn.cli.arguments import format_table, print_table
from cpn.utils.files import write_rows

#: The maximum line width, and the width at which lists and objects are truncated. Neither applies to CSV.
_MAX_LINE_WIDTH, _MAX_JSON_WIDTH = 100, 60
_COLUMN_GAP = 2
#: The table's columns. The other values are listed below their run if they do not fit beside them.
_MAIN_COLUMNS = ("run", "status", "epoch", "best_f1", "best_mean_f1", "test_f1", "val_data", "test_data")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        nargs="?",
        default=Path("outputs"),
        metavar="DIR",
        help="the directory of runs (default: ./outputs)",
    )
    parser.add_argument("--csv", action="store_true", help="print CSV instead of a table")


def _encode_cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value


def _format_cell(cell: Any) -> str:
    if cell is None:
        return "-"
    text = f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    text = text if text.isprintable() else repr(text)
    is_long_json = len(text) > _MAX_JSON_WIDTH and text.startswith(("[", "{"))
    return f"{text[: _MAX_JSON_WIDTH - 3]}..." if is_long_json else text


def _print_compact_table(rows: list[list[str]]) -> None:
    """Print the main columns of `rows` as a table, and each run's other values as wrapped lines below its row."""
    runs = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    columns = [column for column in _MAIN_COLUMNS[1:] if column in rows[0]]
    cells = [columns, *([run[column] for column in columns] for run in runs)]
    name_width = _MAX_LINE_WIDTH - _COLUMN_GAP - max(map(len, format_table(cells)))
    # A longer name gets a line of its own, because commands need it in full.
    names = ["run", *(run["run"] if len(run["run"]) <= name_width else "" for run in runs)]
    header, *lines = format_table([[name, *row] for name, row in zip(names, cells, strict=True)])
    print(header)
    for run, name, line in zip(runs, names[1:], lines, strict=True):
        if not name:
            print(textwrap.fill(run["run"], _MAX_LINE_WIDTH, break_on_hyphens=False))
        print(line)
        values = [f"{column}={value}" for column, value in run.items() if column not in _MAIN_COLUMNS and value != "-"]
        wrapped = textwrap.wrap("  ".join(values), _MAX_LINE_WIDTH - 4, break_on_hyphens=False)
        print("".join(f"    {part}\n" for part in wrapped), end="")


def run(arguments: argparse.Namespace) -> None:
    from cpn.training.run_comparison import compare_runs

    runs = compare_runs(arguments.path)
    rows = [list(runs[0]), *([_encode_cell(value) for value in run.values()] for run in runs)]
    if arguments.csv:
        write_rows(sys.stdout, rows)
        return
    cells = [[_format_cell(cell) for cell in row] for row in rows]
    if max(map(len, format_table(cells))) <= _MAX_LINE_WIDTH:
        print_table(cells)
    else:
        _print_compact_table(cells)
