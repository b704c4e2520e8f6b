import contextlib
import re
from pathlib import Path

import pytest

from onnxtrt import surgery
from onnxtrt.cli import build, diff
from onnxtrt.symbolic import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(surgery, "_user_passes", [])
    monkeypatch.setattr(registry.registered, "functions", {})
    (script := tmp_path / "example.py").write_text("\n".join(examples(page)))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "example"})


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/.])(?:onnxtrt|tests|benchmarks|models)/[\w/.]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_code_names_exist():
    folders = ("onnxtrt", "tests", "benchmarks", "models")
    files = [file for folder in folders for kind in ("py", "html") for file in (ROOT / folder).rglob(f"*.{kind}")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("command", [build, diff], ids=["build", "diff"])
def test_every_flag_is_documented(command, capsys):
    with contextlib.suppress(SystemExit):
        command.main(["--help"])
    flags = set(re.findall(r"--[a-zA-Z][\w-]*\w", capsys.readouterr().out))
    documented = set(re.findall(r"--[\w-]+", (ROOT / "docs/cli.md").read_text()))
    assert flags - documented - {"--output", "--version"} == {"--help"}
