import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from onnxtrt.report import Report, plot
from onnxtrt.report.page import page
from tests.report.examples import full_report, with_every_text

HOSTILE = "\"'></title></style></svg><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>{{7*7}}\ud800"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")

# Loads each page in a frame of the same origin, and writes what the browser made of it into its own text.
PROBE = """<body><script>
const results = {};
addEventListener("load", () => {
  for (const frame of document.querySelectorAll("iframe")) {
    const inner = frame.contentDocument, style = frame.contentWindow.getComputedStyle(inner.body);
    results[frame.name] = {
      hacked: "hacked" in frame.contentWindow,
      foreign: inner.querySelectorAll("script, img").length,
      loads: frame.contentWindow.performance.getEntriesByType("resource").length,
      sideways: inner.documentElement.scrollWidth > frame.clientWidth,
      rows: [...inner.querySelectorAll("tr")].filter(row => row.checkVisibility()).length,
      verdict: inner.querySelector("h1").innerText,
      colours: [style.color, style.backgroundColor].map(colour => Number(colour.match(/\\d+/)[0])),
    };
  }
  document.body.textContent = "RESULTS" + JSON.stringify(results) + "END";
});
</script>"""


def elements(text):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(text)
    return found


def test_the_page_has_every_part_and_refers_to_nothing_outside():
    text = page(full_report())
    sections = {attributes.get("id") for tag, attributes in elements(text) if tag == "section"}
    assert sections >= {
        "stages",
        "divergences",
        "profile",
        "outputs",
        "segments",
        "precision",
        "rewrites",
        "environment",
    }
    assert "net.py:30: y = self.fc(x)" in text and "0.999100" in text and "1e-1 to 1e0: 1" in text
    assert not re.search(r"https?:|src=|url\(|@import|<script", text)


def test_an_empty_report_makes_a_page():
    assert "<h1>Nothing was checked</h1>" in page(Report())


def test_hostile_names_add_no_markup():
    def skeleton(text):
        return [(tag, list(attributes)) for tag, attributes in elements(page(with_every_text(full_report(), text)))]

    assert skeleton(HOSTILE) == skeleton("harmless")
    assert "{{7*7}}" in page(with_every_text(full_report(), HOSTILE))


def test_a_notebook_gets_the_page_in_a_sandbox():
    report = with_every_text(full_report(), HOSTILE)
    [(tag, attributes)] = elements(report._repr_html_())
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", None, page(report))


def test_the_plot_of_a_large_graph_is_thinned_but_keeps_a_lone_spike():
    tensors = full_report(10_000).error_profile
    tensors[1234].error = float("inf")
    points = plot.ErrorChart(tensors, [], 0.03).points
    assert len(points) < 300
    assert min(points, key=lambda point: point.y).tensor is tensors[1234]


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
@pytest.mark.parametrize("dark", [False, True])
def test_pages_in_a_browser(tmp_path, dark):
    pages = {
        "hostile": (with_every_text(full_report(), HOSTILE), 1000),
        "phone": (full_report(), 380),
        "large": (full_report(60 if dark else 10_000), 1000),
    }
    frames = (
        f'<iframe name={name} width={w} srcdoc="{html.escape(page(r))}"></iframe>' for name, (r, w) in pages.items()
    )
    (tmp_path / "probe.html").write_text('<meta charset="utf-8">' + PROBE + "".join(frames), "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += [f"--blink-settings=preferredColorScheme={int(not dark)}", "--dump-dom"]
    command = [CHROMIUM, *flags, (tmp_path / "probe.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    results = json.loads(html.unescape(re.search("RESULTS({.*})END", shown)[1]))
    assert results.keys() == pages.keys()
    for result in results.values():
        assert [fault for fault in ("hacked", "foreign", "loads", "sideways") if result[fault]] == []
        assert result["verdict"].startswith("Failed") and 10 < result["rows"] < 100
        text, background = result["colours"]
        assert (text - background if dark else background - text) > 150
