from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpn.io.annotations.csv_reader import parse_integer, read_table
from cpn.utils.errors import InputError

ROWS = "id,class,note\n" + "".join(f"{i},{i % 3 + 1},cell\n" for i in range(1, 7))


def parse_csv_text(path, text):
    path.write_text(text)
    return [(row["id"], row["class"]) for _, row in read_table(path, ("id", "class"))]


@given(
    st.lists(st.text('a,;" é', max_size=5).map(lambda text: f"x{text}x"), max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8-sig", "utf-16"]),
)
def test_parsing_is_independent_of_separator_and_encoding(tmp_path_factory, cells, separator, encoding):
    lines = ["Export of plate 3", "", f"Note{separator} ID "]
    lines += [f'1{separator}"{cell.replace(chr(34), 2 * chr(34))}" \r\n{separator}' for cell in cells]
    (path := tmp_path_factory.getbasetemp() / "table.csv").write_bytes("\r\n".join(lines).encode(encoding))
    assert [row["id"] for _, row in read_table(path, ["id"])] == cells


def test_comma_in_header_and_newline_in_cell_are_parsed(tmp_path):
    assert parse_csv_text(tmp_path / "a.csv", 'id;class;area, px\n1;2;3,5\n2;1;"two\nlines"\n') == [
        ("1", "2"),
        ("2", "1"),
    ]


def test_unclosed_quote_is_rejected_with_line_number(tmp_path):
    with pytest.raises(InputError, match="line 3: a quote"):
        parse_csv_text(tmp_path / "a.csv", ROWS.replace("2,3,cell", '2,3,"cell'))


@given(st.lists(st.sampled_from([i for i in range(14, len(ROWS)) if {ROWS[i - 1], ROWS[i]} & set(",\n")]), max_size=3))
def test_unbalanced_quotes_never_drop_a_row(tmp_path_factory, offsets):
    text = ROWS
    for offset in sorted(offsets, reverse=True):
        text = text[:offset] + '"' + text[offset:]
    with suppress(InputError):
        assert len(parse_csv_text(tmp_path_factory.getbasetemp() / "quotes.csv", text)) == 6


def test_spreadsheet_integer_formats_are_parsed():
    assert [parse_integer(text) for text in ("20", " 20.0", "20,00", "2.0E+01", 20.0)] == [20] * 5
    assert [parse_integer(text) for text in ("1.000", "2.5", "-1", "", "NaN", "9" * 30)] == [None] * 6


def test_unicode_is_normalised(tmp_path):
    assert parse_csv_text(tmp_path / "a.csv", "id,class\n1,co\u0308rt\n2,c\u00f6rt\n") == [("1", "cört"), ("2", "cört")]
