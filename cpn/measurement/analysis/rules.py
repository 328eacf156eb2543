"""The rules of `derive` and `classify`, and their application to an object table."""

import difflib
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from cpn.measurement.analysis import expressions
from cpn.measurement.analysis.expressions import Node
from cpn.measurement.analysis.thresholds import estimate_threshold
from cpn.measurement.tables import Table, round_significant
from cpn.utils.errors import InputError
from cpn.utils.files import sanitize_text

log = logging.getLogger(__name__)
#: The class of the objects for which no condition holds.
UNCLASSIFIED = "unclassified"
#: Classes by rule replace these columns. The classes of the model or the annotations move to the mapped names.
ORIGINAL_CLASS_COLUMNS = {"class": "original_class", "class_name": "original_class_name"}
#: The text columns of an object table, besides the groups of a pattern.
TEXT_COLUMNS = frozenset({"class_name", "original_class_name", "region_name"})
_RESERVED_NAMES = frozenset({"image", "and", "or", "not", *TEXT_COLUMNS, *ORIGINAL_CLASS_COLUMNS.values()})
_DEFINITION_PATTERN = re.compile(rf"""\s*({expressions.QUOTED_PATTERN}|[^=<>!"'`]*)\s*=(?!=)(.*)""", re.DOTALL)
_EXAMPLES = {"--derive": "ratio=mean_GFP/ring_mean_GFP", "--classify": "positive=od_dab>0.03"}
_MAX_NAME_LENGTH = 100
#: ImageJ has 255 groups, of which one is needed for the unclassified objects.
_MAX_CLASS_COUNT = 254

#: Yields an image's table in chunks, with `id` and those of the given columns that it has.
TableReader = Callable[[Collection[str]], Iterable[Table]]


class Rule(NamedTuple):
    flag: str
    name: str
    expression: Node
    #: The user's NAME=EXPRESSION.
    definition: str

    def create_error(self, message: str) -> InputError:
        return InputError(f"{self.flag} {self.definition!r}: {message}")

    @property
    def auto_columns(self) -> list[str]:
        return [node.text for node in self.expression.iter_nodes() if node.operator == "auto"]


def _parse_rule(flag: str, definition: str) -> Rule:
    match = _DEFINITION_PATTERN.fullmatch(definition)
    name = match[1].strip() if match else ""
    name = " ".join((name[1:-1] if name.startswith(tuple("\"'`")) else name).split())
    try:
        if match is None or not name:
            raise InputError(f"expected a name, = and an expression, as in '{_EXAMPLES[flag]}'.")
        if len(name) > _MAX_NAME_LENGTH or not name.isprintable():
            raise InputError(f"the name must have at most {_MAX_NAME_LENGTH} printable characters.")
        if flag == "--derive" and name.startswith(tuple("=+-@")):
            raise InputError(f"spreadsheets would evaluate a column name that starts with {name[0]}. Rename it.")
        expression = expressions.parse_expression(match[2])
        if flag == "--classify" and not expression.is_condition:
            raise InputError(f"expected a condition, as in '{_EXAMPLES[flag]}'.")
    except InputError as error:
        raise InputError(f"{flag} {definition[:200]!r}: {error}") from None
    return Rule(flag, name, expression, definition)


def format_nearest_names(name: str, candidates: Collection[str]) -> str:
    """Return a sentence with the `candidates` that are most similar to `name`."""
    by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), by_casefold, n=4, cutoff=0)
    return "The nearest names are " + ", ".join(f'"{by_casefold[match]}"' for match in matches) + "."


@dataclass(frozen=True)
class Rules:
    """The derived columns and the classes of an experiment, each in the order of evaluation."""

    derived: tuple[Rule, ...] = ()
    classes: tuple[Rule, ...] = ()
    #: Set by `estimate_thresholds`.
    thresholds: expressions.Thresholds = field(default_factory=dict)

    @classmethod
    def parse(cls, derive: Sequence[str], classify: Sequence[str]) -> Self:
        if len(classify) > _MAX_CLASS_COUNT:
            raise InputError(f"--classify is given {len(classify)} times, but the limit is {_MAX_CLASS_COUNT}.")
        return cls(
            tuple(_parse_rule("--derive", definition) for definition in derive),
            tuple(_parse_rule("--classify", definition) for definition in classify),
        )

    def __iter__(self) -> Iterator[Rule]:
        return iter((*self.derived, *self.classes))

    def __bool__(self) -> bool:
        return bool(self.derived or self.classes)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of class i + 1 at index i. Empty without class rules."""
        return tuple(dict.fromkeys([*(rule.name for rule in self.classes), UNCLASSIFIED])) if self.classes else ()

    @property
    def input_columns(self) -> set[str]:
        """The columns that `compute_columns` may read."""
        nodes = (node for rule in self for node in rule.expression.iter_nodes())
        names = {node.text for node in nodes if node.is_column or node.operator == "auto"}
        return names | {*ORIGINAL_CLASS_COLUMNS} if self.classes else names

    @property
    def threshold_columns(self) -> dict[str, float | None]:
        """The automatic thresholds, as columns of images.csv and summary.csv."""
        return {f"threshold_{name}": value for name, value in self.thresholds.items()}

    def find_dependent_columns(self, columns: Iterable[str]) -> set[str]:
        """Return `columns` and the derived columns that are computed from any of them."""
        dependent = set(columns)
        for rule in self.derived:
            if any(node.is_column and node.text in dependent for node in rule.expression.iter_nodes()):
                dependent.add(rule.name)
        return dependent

    @property
    def applicable_classes(self) -> tuple[Rule, ...]:
        """The class rules before the first that lacks a threshold. Later rules would receive that rule's objects."""
        undefined: set[str] = set()
        for index, rule in enumerate(self, -len(self.derived)):
            if any(self.thresholds[name] is None for name in rule.auto_columns) or any(
                node.is_column and node.text in undefined for node in rule.expression.iter_nodes()
            ):
                if index >= 0:
                    return self.classes[:index]
                undefined.add(rule.name)
        return self.classes

    @property
    def undetermined_classes(self) -> set[str]:
        """The classes whose counts are unknown because a threshold is missing."""
        return {rule.name for rule in self.classes[len(self.applicable_classes) :]} - {UNCLASSIFIED}

    def check_columns(self, table: Table, image_name: str) -> None:
        """Raise `InputError` if a rule reads a column that `table` lacks, or would replace one that it has."""
        table = dict(table)
        for rule in self:
            for name in expressions.iter_numeric_columns(rule.expression, table):
                if name not in table:
                    raise rule.create_error(
                        f'the table of {image_name} has no column "{name}". {format_nearest_names(name, table)}'
                    )
                if name in TEXT_COLUMNS:
                    raise rule.create_error(f'"{name}" is text. Compare it with == or != to text in quotes.')
            if rule.flag == "--derive":
                if rule.name in table or rule.name in _RESERVED_NAMES:
                    raise rule.create_error(f'the name "{rule.name}" is already in use. Choose another name.')
                table[rule.name] = np.zeros(0)

    def warn_about_missing_columns(self, table: Table, image_name: str) -> None:
        """Warn about a column that only measuring shows to be missing, such as the stains of a dark image."""
        names = {name for rule in self for name in expressions.iter_numeric_columns(rule.expression, table)}
        for name in sorted(names - table.keys() - {rule.name for rule in self.derived}):
            log.warning('%s: has no column "%s", so no condition on it holds for its objects.', image_name, name)

    def warn_about_unmatched_text(self, readers: Sequence[TableReader]) -> None:
        """Warn about quoted text, such as a mistyped region name, that no object of `readers` has in its column."""
        nodes = [node for rule in self for node in rule.expression.iter_nodes() if node.operator in ("==", "!=")]
        nodes = [node for node in nodes if all(operand.is_column for operand in node.operands)]
        names = {operand.text for node in nodes for operand in node.operands}
        values_by_comparison: dict[tuple[str, str], set[str]] = defaultdict(set)
        for table in (table for read in readers if nodes for table in read(names)):
            for column, text in filter(None, (expressions.match_text_comparison(node, table) for node in nodes)):
                values_by_comparison[column, text].update(filter(None, table[column]))
        for (column, text), values in values_by_comparison.items():
            if values and not values & {text, sanitize_text(text)}:
                log.warning('No object has the %s "%s". %s', column, text, format_nearest_names(text, sorted(values)))

    def add_derived_columns(self, table: Table) -> Table:
        """Return `table` with the derived columns, rounded as in the CSV so that the file reproduces every class."""
        table = dict(table)
        for rule in self.derived:
            table[rule.name] = round_significant(
                expressions.evaluate_expression(rule.expression, table, self.thresholds)
            )
        return table

    def read_values(self, name: str, readers: Sequence[TableReader]) -> np.ndarray:
        """Return the measured or derived column `name` of the objects of all `readers`."""
        tables = (table for read in readers for table in read(Rules(self.derived).input_columns | {name}))
        parts = (expressions.get_numbers(self.add_derived_columns(table), name) for table in tables)
        return np.concatenate([np.zeros(0), *parts])

    def estimate_thresholds(self, readers: Sequence[TableReader]) -> Self:
        """Return a copy with the threshold of each column in `auto`, from the pooled objects of all `readers`."""
        thresholds: dict[str, float | None] = {}
        for index, rule in enumerate(self):
            preceding = Rules(self.derived[:index], (), thresholds)
            for name in (name for name in rule.auto_columns if name not in thresholds):
                values = preceding.read_values(name, readers)
                thresholds[name], count = estimate_threshold(values), np.isfinite(values).sum()
                if thresholds[name] is None:
                    log.warning(
                        "auto(%s): the %d values do not form two groups, so there is no threshold, and the objects "
                        "remain unclassified. Add control images, or replace auto(%s) by a number.",
                        *(name, count, name),
                    )
                else:
                    log.info("auto(%s) is %.7g, from %d objects.", name, thresholds[name], count)
        return replace(self, thresholds=thresholds)

    def compute_columns(self, table: Table, keeps_original_classes: bool) -> Table:
        """Return the columns that the rules add to `table`, or replace in it."""
        table = self.add_derived_columns(table)
        columns = {rule.name: table[rule.name] for rule in self.derived}
        if not self.classes:
            return columns
        names = self.class_names
        indices = np.full(len(table["id"]), names.index(UNCLASSIFIED), np.int32)
        for rule in reversed(self.applicable_classes):
            is_member = expressions.evaluate_expression(rule.expression, table, self.thresholds) == 1
            indices[is_member] = names.index(rule.name)
        columns |= {"class": indices + 1, "class_name": np.array(names, object)[indices]}
        if keeps_original_classes:
            columns |= {new: table[name] for name, new in ORIGINAL_CLASS_COLUMNS.items() if name in table}
        return columns

    def count_classes(self, classes: np.ndarray) -> dict[str, int | None]:
        """Return the `count_` columns for the class ids of some objects."""
        counts = np.bincount(classes, minlength=len(self.class_names) + 1)[1:].tolist()
        undetermined = self.undetermined_classes
        return {
            f"count_{name}": None if name in undetermined else count
            for name, count in zip(self.class_names, counts, strict=True)
        }


def has_original_classes(table: Table) -> bool:
    """Return whether the model or the annotations distinguish classes, which classes by rule must then preserve."""
    return "class_name" in table or bool((table["class"] != 1).any())
