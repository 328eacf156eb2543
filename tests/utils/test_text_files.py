import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpn import InputError, Schedule
from cpn.utils.files import parse_json, read_text


def write_encoded(directory, text, encoding):
    path = directory / "text.json"
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["zelle-ü", "Größe µm²", "informações à Søren", "", "Muñoz “é”"])
def test_common_encodings_give_the_same_schedule(tmp_path, encoding, name):
    path = write_encoded(tmp_path, f'{{\r\n"checkpoint": "{name}.pt",\r\n"epochs": [1e2, 3]}}\r\n', encoding)
    assert [(c.checkpoint, c.epochs) for c in Schedule.load(path)] == [(f"{name}.pt", 100), (f"{name}.pt", 3)]


@given(text=st.text("ab1 üядро細κ½", max_size=12), encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_is_never_detected_as_a_code_page(tmp_path_factory, text, encoding):
    assert read_text(write_encoded(tmp_path_factory.getbasetemp(), f"[{text}]", encoding), 100) == f"[{text}]"


@pytest.mark.parametrize("padding", ["", "1,2,plain\n" * 2000])
@pytest.mark.parametrize(
    ("word", "encoding"),
    [("ядро", "cp1251"), ("GFPфиджи", "cp1251"), ("ёж", "cp1251"), ("ядро", "koi8_r"), ("ядро", "cp866"),
     ("κύτταρα", "cp1253"), ("细胞", "gbk"), ("細胞核", "shift_jis")],
)  # fmt: skip
def test_other_code_pages_are_rejected(tmp_path, word, encoding, padding):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_text(write_encoded(tmp_path, f"{padding}3,4,{word}\n{padding}", encoding), 10**6)


@given(st.text("{}[]\",:/\\ \n01aeTN'", max_size=20))
def test_any_text_parses_as_json_or_raises_input_error(text):
    try:
        value = parse_json(text, "file")
    except InputError as error:
        assert str(error).startswith("file")
    else:
        assert repr(value) == repr(json.loads(text))
