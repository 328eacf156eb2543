"""Rewrites the tables of docs/schedule.md from the settings: `python -m cpn.config.reference`.

A table follows a comment that names its keys, `<!-- keys: epochs lr -->`, or a class, `<!-- rest of: Loss -->`. The
latter lists the class's keys that no comment names.
"""

import json
import re
from pathlib import Path

from cpn.config.settings import SECTIONS, Config
from cpn.config.types import DataSource, StrictModel
from cpn.utils.files import write_text

PAGE_PATH = Path(__file__).parents[2] / "docs" / "schedule.md"
_TABLE_PATTERN = re.compile(r"(?P<comment><!-- (?P<kind>keys|rest of): (?P<names>[^>]*) -->\n)(\|.*\n)*")


def _format_table(model_class: type[StrictModel], keys: list[str]) -> str:
    defaults = model_class.model_construct().model_dump(mode="json")
    descriptions = {key: str(model_class.model_fields[key].description).replace("\n", " ") for key in keys}
    rows = [f"| `{key}` | `{json.dumps(defaults[key])}` | {descriptions[key]} |\n" for key in keys]
    return "| Key | Default | Meaning |\n| --- | --- | --- |\n" + "".join(rows)


def fill_tables(page: str) -> str:
    listed_keys = {
        key for match in _TABLE_PATTERN.finditer(page) if match["kind"] == "keys" for key in match["names"].split()
    }
    sections = {section.__name__: section for section in SECTIONS}

    def fill_table(match: re.Match[str]) -> str:
        if match["kind"] == "keys":
            return match["comment"] + _format_table(Config, match["names"].split())
        if match["names"] == "DataSource":
            return match["comment"] + _format_table(DataSource, list(DataSource.model_fields))
        keys = [key for key in sections[match["names"]].model_fields if key not in listed_keys]
        listed_keys.update(keys)
        return match["comment"] + _format_table(Config, keys)

    return _TABLE_PATTERN.sub(fill_table, page)


if __name__ == "__main__":
    write_text(PAGE_PATH, fill_tables(PAGE_PATH.read_text(encoding="utf-8")))
