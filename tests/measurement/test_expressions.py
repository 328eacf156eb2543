"""The expression language, the automatic threshold and the CSV kernels of `derive` and `classify`."""

import csv
import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpn.measurement.analysis.csv_blocks import CsvBlock
from cpn.measurement.analysis.expressions import evaluate_expression, parse_expression
from cpn.measurement.analysis.rules import Rules
from cpn.measurement.analysis.thresholds import estimate_threshold
from cpn.utils.errors import InputError

TABLE = {
    "id": np.arange(1, 4),
    "class": np.ones(3, int),
    "a": np.array([2.0, -1.5, 7.0]),
    "b": np.array([4.0, 0.0, np.nan]),
    "mean_Alexa 488": np.array([1, 2, 3]),
    "region_name": np.array(["Tumour", None, "'=x"], object),
    "dose": np.array(["10", "0.5", "none"], object),
}


def evaluate_text(text):
    return [None if math.isnan(value) else value for value in evaluate_expression(parse_expression(text), TABLE, {})]


def combine_operands(operands, operators):
    binary = st.tuples(operands, st.sampled_from(operators), operands).map(" ".join)
    return binary | binary.map("({})".format)


ARITHMETIC = st.recursive(
    st.sampled_from(["a", "0.0", "1.5", "2.", ".25", "3e1"]),
    lambda operands: (
        combine_operands(operands, "+-*/")
        | operands.map("-{}".format)
        | operands.map("abs({}) ** 2.0".format)
        | st.tuples(operands, operands).map(lambda pair: "max({}, {})".format(*pair))
    ),
    max_leaves=6,
)
COMPARISONS = st.tuples(ARITHMETIC, st.sampled_from(["<", "<=", ">", ">=", "==", "!=", "< a <="]), ARITHMETIC)
CONDITIONS = st.recursive(
    COMPARISONS.map(" ".join),
    lambda operands: combine_operands(operands, ["and", "or"]) | operands.map("not {}".format),
    max_leaves=3,
)


@given(ARITHMETIC | CONDITIONS)
def test_expressions_equal_python(text):
    for a, actual in zip(TABLE["a"].tolist(), evaluate_text(text), strict=True):
        try:
            assert actual == pytest.approx(float(eval(text, {"a": a})))
        except ZeroDivisionError:
            assert actual is None or parse_expression(text).is_condition


@given(st.text() | st.lists(st.sampled_from([*"()+-^<,'\"= a1", "not ", " or ", "auto(", "min(", "=="])).map("".join))
def test_any_text_is_evaluated_or_refused(text):
    try:
        rules = Rules.parse([f"x={text}"], [])
        rules.check_columns(TABLE, "image")
    except InputError as error:
        assert str(error).startswith("--derive")
    else:
        assert rules.estimate_thresholds([lambda _: [TABLE]]).compute_columns(TABLE, False)["x"].shape == (3,)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a / b", [0.5, None, None]),
        ("1 / (a / b)", [2, None, None]),
        ("-2 ^ 2 ^ 3 + 2 ** -1", [-255.5] * 3),
        ("sqrt(a * 8) > 0 and log10(100) == 2", [1, None, 1]),
        ("not b > 1", [0, 1, None]),
        ("b != 0", [1, 0, None]),
        ("b > 1 or a > 5", [1, 0, 1]),
        ("b > 1 and a < 5", [1, 0, 0]),
        ("100 * ((a > 0) + (a > 3))", [100, 0, 200]),
        ("""'mean_Alexa 488' + "mean_Alexa 488" + `mean_Alexa 488`""", [3, 6, 9]),
        ("region_name == 'Tumour' or '=x' == region_name", [1, 0, 1]),
        ("dose * 2", [20, 1, None]),
        ("(" * 120 + "1" + ")" * 120, [1] * 3),
        ("-" * 250 + "1", [1] * 3),
    ],
)
def test_expression_values(text, expected):
    assert evaluate_text(text) == expected


@pytest.mark.parametrize(
    ("derive", "classify", "message"),
    [
        ([], ["a>=3"], "expected a name"),
        ([], ["large=a"], "expected a condition"),
        ([], ["large=a=3"], "Write == instead"),
        ([], ["large=a>1 & b>1"], "Write and instead"),
        ([], ["large=a>1 and 3"], "applies to conditions"),
        ([], ["large=a>auto(a+b)"], "one column name"),
        ([], ["large=region_name>1"], "is text"),
        (["x=mean_Alexa 488"], [], "in quotes"),
        (["x='mean_alexa488'"], [], 'nearest names are "mean_Alexa 488"'),
        (["x=y", "y=a"], [], 'no column "y"'),
        (["a=b"], [], "already in use"),
        (["x=print('a')"], [], 'no function "print"'),
        (["x=a.real"], [], "expected an operator"),
        (["x=" + "(" * 5000], [], "more than 256 tokens"),
    ],
)
def test_invalid_rules_are_refused(derive, classify, message):
    with pytest.raises(InputError, match=message):
        Rules.parse(derive, classify).check_columns(TABLE, "image")


def test_the_first_class_that_holds_is_assigned():
    rules = Rules.parse(["c=a*2"], ["high=c>10", "'low + rare'=b>1", "high=a>0"])
    assert rules.compute_columns(TABLE, False)["class_name"].tolist() == ["low + rare", "unclassified", "high"]


UNIMODAL_SAMPLERS = {
    "normal": lambda rng, count: rng.normal(5, 1, count),
    "lognormal": lambda rng, count: rng.lognormal(0, 1, count),
    "uniform": lambda rng, count: rng.uniform(0, 1, count),
    "heavy tails": lambda rng, count: rng.standard_t(2, count),
    "integer medians": lambda rng, count: np.median(rng.poisson(20, (count, 6)), 1),
    "saturated": lambda rng, count: rng.lognormal(5, 0.5, count).clip(max=255),
    "clipped at zero": lambda rng, count: rng.normal(0.5, 1, count).clip(0),
    "constant": lambda _, count: np.ones(count),
}


@pytest.mark.parametrize("name", UNIMODAL_SAMPLERS)
def test_one_group_has_no_threshold(name):
    rng = np.random.default_rng(0)
    assert {estimate_threshold(UNIMODAL_SAMPLERS[name](rng, count)) for count in (0, 100, 30_000)} == {None}


def test_thresholds_separate_unequal_groups():
    rng = np.random.default_rng(0)
    for low, high in (
        (rng.normal(0, 1, 10), rng.normal(10, 1, 10)),
        (rng.normal(0, 1, 500), rng.normal(4.5, 1, 500)),
        (rng.normal(10, 1, 5000), rng.normal(20, 2, 100)),
        (rng.lognormal(0, 0.3, 200), rng.lognormal(3, 0.8, 2000)),
        (rng.lognormal(-8, 1, 200), rng.uniform(0.03, 0.2, 30)),
        (np.zeros(40), np.ones(5)),
        (rng.normal(40, 10, 300), np.full(30, 255)),
        (np.zeros(300), rng.normal(0.1, 0.03, 60)),
    ):
        threshold = estimate_threshold(np.concatenate([low, [np.nan], high]))
        assert np.mean(low < threshold) > 0.96 and np.mean(high > threshold) > 0.96


@given(st.lists(st.tuples(st.floats(), st.integers(-(2**62), 2**62), st.text('ab, "é;'))))
def test_csv_blocks_equal_the_csv_module(rows):
    rows = [[f"{number:.7}" if math.isfinite(number) else "", str(integer), text] for number, integer, text in rows]
    csv.writer(file := io.StringIO(), lineterminator="\n").writerows(rows)
    block = CsvBlock(3, file.getvalue().encode())
    for index in (0, 1):
        np.testing.assert_array_equal(block.read_numbers(index), [float(row[index] or "nan") for row in rows])
    output = block.format_rows([2, block.read_text(2), 0]).decode()
    assert list(csv.reader(io.StringIO(output))) == [[row[2], row[2], row[0]] for row in rows]
