"""Arguments and printing that several commands share."""

import argparse
import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from cpn.utils.errors import InputError


class CommandParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be {minimum} or more")
        return int(text)

    return parse_integer


def make_range_parser(minimum: float, maximum: float) -> Callable[[str], float]:
    def parse_float(text: str) -> float:
        if not minimum <= float(text) <= maximum:
            raise argparse.ArgumentTypeError(f"must be from {minimum:g} to {maximum:g}")
        return float(text)

    return parse_float


def add_pattern_argument(parser: argparse.ArgumentParser) -> None:
    """Add --pattern as an alias of --set pattern=REGEX. Call it after `add_override_argument`."""
    parser.add_argument(
        "--pattern",
        dest="overrides",
        action="append",
        type=lambda text: f"pattern={json.dumps(text)}",
        metavar="REGEX",
        help="groups named channel, z and t join files, as in cpn predict",
    )


def add_override_argument(parser: argparse.ArgumentParser, help_text: str = "change a setting") -> None:
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"{help_text}. It can be repeated. VALUE is JSON or a bare string; dotted keys set nested values",
    )


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace edited files and those of other programs, but no input"
    )


def parse_allowed_overrides(overrides: Sequence[str], allowed_keys: Sequence[str]) -> dict[str, Any]:
    """Parse the `--set` values of a command that accepts only the keys in `allowed_keys`."""
    from cpn.config.settings import Config, apply_overrides
    from cpn.utils.files import parse_json

    values, schedule_overrides = {}, []
    for override in overrides:
        key, equals, text = override.partition("=")
        if equals and key in allowed_keys and key not in Config.model_fields:  # the command's options validate it
            values[key] = parse_json(text, f"--set {key}")
        else:
            schedule_overrides.append(override)
    values |= apply_overrides({}, schedule_overrides)
    if unknown := sorted(values.keys() - set(allowed_keys)):
        raise InputError(f"--set {unknown[0]}: this command takes only {', '.join(allowed_keys)}.")
    return values


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each of `rows`, the first being the header. Cells are never wrapped or parsed as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    header, *body = ([Text(cell if cell.isprintable() else repr(cell)) for cell in row] for row in rows)
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, no_wrap=True)
    for row in body:
        table.add_row(*row)
    lines = Console(width=2**20).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def print_table(rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(format_table(rows)))
