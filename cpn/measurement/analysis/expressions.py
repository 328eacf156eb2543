"""The expression language of `derive` and `classify`: a parser, and an evaluator over the columns of a table.

Every value is a float64 array. A condition is 1 or 0, and NaN stands for a missing value, which propagates as in SQL.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from cpn.measurement.tables import Table
from cpn.utils.errors import InputError, format_suggestion
from cpn.utils.files import sanitize_text

QUOTED_PATTERN = r"""(?:"[^"]+"|'[^']+'|`[^`]+`)"""
_TOKEN_PATTERN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<symbol>\*\*|[<>=!]=|[-+*/^<>(),]|"
    rf"(?:and|or|not)\b)|(?P<name>\w+)|(?P<quoted>{QUOTED_PATTERN})|(?P<invalid>\S)"
)
#: Bounds the recursion depth of the parser and the evaluator.
_MAX_TOKEN_COUNT = 256
_COMPARISONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
_NOT_PRECEDENCE, _COMPARISON_PRECEDENCE, _SIGN_PRECEDENCE, _POWER_PRECEDENCE = 3, 4, 7, 8
_PRECEDENCES = {"or": 1, "and": 2, "+": 5, "-": 5, "*": 6, "/": 6} | dict.fromkeys(("^", "**"), _POWER_PRECEDENCE)
_PRECEDENCES |= dict.fromkeys(_COMPARISONS, _COMPARISON_PRECEDENCE)
_UNARY_FUNCTIONS = {"abs": np.abs, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "log2": np.log2, "log10": np.log10}
_VARIADIC_FUNCTIONS = {"min": np.minimum, "max": np.maximum}
_ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power, "**": np.power}
_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {**_ARITHMETIC, **_COMPARISONS, **_UNARY_FUNCTIONS}
_OPERATIONS |= {"negate": np.negative, "not": np.logical_not}
#: What to write instead of an operator that other languages use.
_REPLACEMENTS = {"=": "==", "&": "and", "|": "or", "!": "not", "~": "not", "AND": "and", "OR": "or"}

#: The threshold of each column in `auto`, or None if its values do not form two groups.
Thresholds = Mapping[str, float | None]


class Node(NamedTuple):
    """A node of the syntax tree."""

    #: An operator, a function name, or for a leaf "number", "name", "quoted" or "auto".
    operator: str
    operands: tuple["Node", ...] = ()
    #: The digits or the column name of a leaf.
    text: str = ""

    @property
    def is_condition(self) -> bool:
        return self.operator in (*_COMPARISONS, "and", "or", "not")

    @property
    def is_column(self) -> bool:
        return self.operator in ("name", "quoted")

    def iter_nodes(self) -> Iterator["Node"]:
        yield self
        for operand in self.operands:
            yield from operand.iter_nodes()


class _Parser:
    """A precedence-climbing parser. Precedence and associativity are those of Python."""

    def __init__(self, text: str) -> None:
        self._tokens = [(str(match.lastgroup), match[0]) for match in _TOKEN_PATTERN.finditer(text)]
        if len(self._tokens) > _MAX_TOKEN_COUNT:
            raise InputError(f"it has more than {_MAX_TOKEN_COUNT} tokens. Move a part of it to a derived column.")
        self._tokens.append(("end", ""))
        self._index = 0

    def _accept_symbol(self, symbol: str) -> bool:
        is_match = self._tokens[self._index] == ("symbol", symbol)
        self._index += is_match
        return is_match

    def _create_error(self, expected: str) -> InputError:
        kind, text = self._tokens[self._index]
        hint = ""
        if text in _REPLACEMENTS:
            hint = f" Write {_REPLACEMENTS[text]} instead."
        elif kind == "invalid" and text in "\"'`":
            hint = " Close the quote."
        elif text in ("um", "µm", "μm", "px"):
            hint = " Numbers have no unit. Use a column such as area_um2 for microns."
        elif kind in ("name", "number", "invalid"):
            hint = " Put a column name that has spaces or symbols in quotes."
        return InputError(f"expected {expected}, but found {repr(text) if text else 'the end'}.{hint}")

    def _parse_call(self, name: str) -> Node:
        functions = ["auto", *_UNARY_FUNCTIONS, *_VARIADIC_FUNCTIONS]
        if name not in functions:
            raise InputError(
                f'there is no function "{name}". Choose from {", ".join(functions)}.'
                f"{format_suggestion(name, functions)}"
            )
        arguments = [self._parse_expression()]
        while name in _VARIADIC_FUNCTIONS and self._accept_symbol(","):
            arguments.append(self._parse_expression())
        if not self._accept_symbol(")"):
            raise self._create_error('")"')
        if name in _VARIADIC_FUNCTIONS and len(arguments) < 2:
            raise InputError(f"{name}() compares values of one object, and needs at least two arguments.")
        if name != "auto":
            return Node(name, tuple(arguments))
        if not arguments[0].is_column:
            raise InputError("auto() takes one column name. Derive a column from the expression first.")
        return Node("auto", text=arguments[0].text)

    def _parse_operand(self) -> Node:
        if self._accept_symbol("not"):
            return _create_logical_node("not", self._parse_expression(_NOT_PRECEDENCE))
        if self._accept_symbol("-"):
            return Node("negate", (self._parse_expression(_SIGN_PRECEDENCE),))
        if self._accept_symbol("+"):
            return self._parse_expression(_SIGN_PRECEDENCE)
        if self._accept_symbol("("):
            node = self._parse_expression()
            if not self._accept_symbol(")"):
                raise self._create_error('")"')
            return node
        kind, text = self._tokens[self._index]
        if kind not in ("number", "name", "quoted"):
            raise self._create_error("a number or a column")
        self._index += 1
        if kind == "name" and self._accept_symbol("("):
            return self._parse_call(text)
        return Node(kind, text=text[1:-1] if kind == "quoted" else text)

    def _parse_expression(self, min_precedence: int = 1) -> Node:
        node, chained_operand = self._parse_operand(), None
        while (precedence := _PRECEDENCES.get(operator := self._tokens[self._index][1], 0)) >= min_precedence:
            self._index += 1
            right = self._parse_expression(precedence + (precedence != _POWER_PRECEDENCE))
            if operator in ("and", "or"):
                node = _create_logical_node(operator, node, right)
            elif operator in _COMPARISONS and chained_operand is not None:  # a < b < c
                if any(part.is_condition for part in chained_operand.iter_nodes()):  # the tree would grow exponentially
                    raise InputError("a condition cannot be the middle of a chained comparison. Use and.")
                node = Node("and", (node, Node(operator, (chained_operand, right))))
            else:
                node = Node(operator, (node, right))
            chained_operand = right if operator in _COMPARISONS else None
        return node

    def parse(self) -> Node:
        node = self._parse_expression()
        if self._tokens[self._index][0] != "end":
            raise self._create_error("an operator")
        return node


def _create_logical_node(operator: str, *operands: Node) -> Node:
    if not all(operand.is_condition or operand.is_column for operand in operands):
        raise InputError(f'"{operator}" applies to conditions, as in area > 50 and area < 200.')
    return Node(operator, operands)


def parse_expression(text: str) -> Node:
    """Parse `text`. Raise `InputError` with a lower-case message, which the caller prefixes with the option."""
    return _Parser(text).parse()


def match_text_comparison(node: Node, table: Table) -> tuple[str, str] | None:
    """Return (column, text) if `node` compares a text column of `table` with quoted text that names no column."""
    if node.operator in ("==", "!="):
        for column, literal in (node.operands, node.operands[::-1]):
            is_text = column.is_column and column.text in table and table[column.text].dtype == object
            if is_text and literal.operator == "quoted" and literal.text not in table:
                return column.text, literal.text
    return None


def iter_numeric_columns(node: Node, table: Table) -> Iterator[str]:
    """Yield the names of the columns that `node` reads as numbers, whether or not `table` has them."""
    if node.is_column or node.operator == "auto":
        yield node.text
    elif match_text_comparison(node, table) is None:
        for operand in node.operands:
            yield from iter_numeric_columns(operand, table)


def parse_number(text: object) -> float:
    """Convert a table cell to a float, or to NaN if it is not a number."""
    try:
        return float(str(text))
    except ValueError:
        return math.nan


def _replace_nonfinite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def get_numbers(table: Table, name: str) -> np.ndarray:
    """Return the column `name` as float64. Text such as a dose from a file name is parsed; a missing column is NaN."""
    column = table.get(name, np.full(len(table["id"]), np.nan))
    if column.dtype == object:
        column = np.array(list(map(lru_cache(None)(parse_number), column)))
    return _replace_nonfinite(column.astype(np.float64))


def evaluate_expression(node: Node, table: Table, thresholds: Thresholds) -> np.ndarray:
    """Return the value of `node` for each row of `table`. An undefined result, as of a division by zero, is NaN."""
    if node.is_column:
        return get_numbers(table, node.text)
    if not node.operands:
        value = thresholds[node.text] if node.operator == "auto" else float(node.text)
        return _replace_nonfinite(np.full(len(table["id"]), value, np.float64))
    if (comparison := match_text_comparison(node, table)) is not None:
        column, text = table[comparison[0]], comparison[1]
        is_equal = (column == text) | (column == sanitize_text(text))
        return (is_equal == (node.operator == "==")).astype(np.float64)
    operands = [evaluate_expression(operand, table, thresholds) for operand in node.operands]
    is_missing = np.isnan(operands).any(0)
    if node.operator in ("and", "or"):
        deciding_value = node.operator == "or"  # one operand with this truth value decides, even if the other is NaN
        is_decided = np.any([np.abs(values) > 0 if deciding_value else values == 0 for values in operands], 0)
        return np.where(is_decided, float(deciding_value), np.where(is_missing, np.nan, float(not deciding_value)))
    with np.errstate(all="ignore"):
        if node.operator in _VARIADIC_FUNCTIONS:
            values = reduce(_VARIADIC_FUNCTIONS[node.operator], operands)
        else:
            values = _OPERATIONS[node.operator](*operands)
    return np.where(is_missing | ~np.isfinite(values), np.nan, values)


def iter_threshold_comparisons(node: Node) -> Iterator[tuple[str, Node]]:
    """Yield (column, threshold expression) for each comparison of a column with a value that is equal in all rows."""
    for comparison in node.iter_nodes():
        if comparison.operator in ("<", "<=", ">", ">="):
            for column, threshold in (comparison.operands, comparison.operands[::-1]):
                if column.is_column and not any(part.is_column for part in threshold.iter_nodes()):
                    yield column.text, threshold
