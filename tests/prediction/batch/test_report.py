"""The HTML report that each batch job writes."""

import json
import shutil
import subprocess

import pytest
from bs4 import BeautifulSoup

import cpn
from cpn.prediction.batch.report import ReportEntry, write_report

INJECTION_NAME = '<img src=x onerror="document.title=1">&amp;{{7*7}}'
#: A page that loads the report in an iframe, and prints its rendered content as JSON.
INSPECTION_PAGE = """<iframe src="out/report.html" width=420 height=600></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    pictures: all("img").map(image => image.naturalWidth),
    captions: all("figcaption").map(caption => caption.innerText),
    wells: all("td[title]").map(cell => [cell.title, cell.querySelector("b").innerText]),
    fetched: frames[0].performance.getEntriesByType("resource").length,
    fits: page.documentElement.scrollWidth <= 420,
  });
};
</script>"""


def parse_html(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def test_browser_renders_previews_and_wells_and_escapes_names(nuclei, write_field, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    two_centres = (16, 16), (46, 46)
    for name, centres in (("B02_s1", two_centres), ("B02_s2", two_centres[:1]), (f"C11_{INJECTION_NAME}", two_centres)):
        write_field(tmp_path / f"in/{name}.tif", centres=centres)
    nuclei.run(tmp_path / "in", tmp_path / "results", pattern=r"/(?P<well>[A-P]\d\d)_")
    (tmp_path / "out").mkdir()
    shutil.copy(tmp_path / "results/report.html", tmp_path / "out")
    (tmp_path / "inspect.html").write_text(INSPECTION_PAGE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "inspect.html").as_uri()]
    rendered = json.loads(BeautifulSoup(subprocess.run(command, capture_output=True).stdout, "html.parser").pre.text)
    assert (rendered["title"], rendered["pictures"], rendered["fetched"], rendered["fits"]) == (
        "cpn results",
        [256] * 3,
        0,
        True,
    )
    assert any(caption.startswith(f"C11_{INJECTION_NAME}\n2 objects") for caption in rendered["captions"])
    assert rendered["wells"] == [["B02", "3"], ["C11", "2"]]


def make_entry(name, count=5, source="/plate/a.tif", **columns):
    return ReportEntry(name, source, [{"count": count, **columns}])


def test_flagged_images_come_first_and_rare_warnings_are_prioritised(tmp_path):
    images = [make_entry("fine"), *(make_entry(f"empty{n}", 0, warnings=["empty"]) for n in range(500))]
    write_report(
        path := tmp_path / "r.html", tmp_path, [*images, make_entry("rare", warnings=["saturated", "out of focus"])]
    )
    captions = [caption.b.text for caption in parse_html(path)("figcaption")]
    assert captions[:2] == ["rare", "empty0"] and captions[-1] == "fine" and "empty499" in path.read_text()


def test_wells_of_different_plates_and_acquisitions_are_not_summed(tmp_path):
    images = [
        make_entry("a", 1, "/one/A01/s1.tif", well="A01"),
        make_entry("b", 2, "/one/A02/s1.tif", well="A02"),
        make_entry("c", 4, "/one/A02/s2.tif", well="A02"),
        make_entry("d", 8, "/two/A01_s1.tif", well="A01"),
        make_entry("e", 16, "/two/p.zarr/A/1/0", well="A1", acquisition="first"),
        make_entry("f", 32, "/two/p.zarr/A/1/1", well="A1", acquisition="second"),
        ReportEntry("movie", "/two/q.czi#1", [{"count": n, "well": "<b>", "position": "1"} for n in (60, 68)]),
    ]
    write_report(path := tmp_path / "r.html", tmp_path, images)
    plates = {h.text: [cell.text for cell in h.find_next("table")("b")] for h in parse_html(path)("h3")}
    assert plates == {
        "/one": ["1", "6"],
        "/two": ["8"],
        "/two/p.zarr, first": ["16"],
        "/two/p.zarr, second": ["32"],
        "/two/q.czi": ["64"],
    }


def test_the_page_stays_small_for_a_hundred_thousand_images(tmp_path):
    images = [
        make_entry(
            f"image{n}",
            n % 300,
            f"/plate{n // 384}/a.tif",
            well=f"{chr(65 + n % 384 // 24)}{n % 24 + 1}",
            warnings=["empty"] * (n % 3 == 0),
        )
        for n in range(100_000)
    ]
    write_report(path := tmp_path / "r.html", tmp_path, images)
    text = path.read_text()
    assert len(text) < 2**20 and text.count("<figure>") == 180 and "100,000 images" in text and "more plates" in text


def test_report_covers_all_jobs_and_never_overwrites_a_user_file(nuclei, write_field, tmp_path, caplog):
    out, report = tmp_path / "out", tmp_path / "out/report.html"
    for name, formats in (("a", "csv"), ("b", "tiff")):
        nuclei.run(write_field(tmp_path / f"{name}.tif", 1000 + ord(name)), out, formats)
    assert len(parse_html(report)("img")) == 2
    report.write_text("my notes")
    assert nuclei.run(write_field(tmp_path / "c.tif"), out).done
    assert report.read_text() == "my notes" and "report.html" in caplog.text
    nuclei.run(tmp_path / "c.tif", out, overwrite=True)
    assert len(parse_html(report)("img")) == 3
    cpn.evaluate(out / "c_label.tiff", out / "c_label.tiff", html=report)
    assert "Evaluation" in report.read_text()
