from cpn import Config
from cpn.config.reference import PAGE_PATH, fill_tables


def test_manual_lists_each_key_once():
    page = PAGE_PATH.read_text(encoding="utf-8")
    assert page == fill_tables(page), "run python -m cpn.config.reference"
    assert [key for key in Config.model_fields if page.count(f"\n| `{key}` |") != 1] == []
