"""A page's `python` blocks run as one script, on the CPU. A block fenced as `py` is only shown."""

import importlib
import os
import re
import runpy
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from ranks import FRESH

ROOT = Path(__file__).parents[1]
SOURCES = ("sparsepool", "csrc", "tests")
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def script_of(text):
    """The blocks, on the lines that they have in the page."""
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + textwrap.dedent(
            block[1]
        )
    return script


PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def test_the_script_has_the_python_blocks_on_their_own_lines():
    page = "text\n```python\na\n```\n```py\nb\n```\n- item\n  ```python\n  c\n  ```\n"
    assert script_of(page) == "\n\na\n\n\n\n\n\n\nc\n"


def hide_gpus_and_enter(folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(folder)


def run_as_main(script):
    runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(text_of(page))])
def test_the_examples_run(page, tmp_path):
    script = tmp_path / f"page_{Path(page).stem}.py"
    script.write_text(script_of(text_of(page)), encoding="utf-8")
    with ProcessPoolExecutor(1, FRESH, hide_gpus_and_enter, (tmp_path,)) as process:
        process.submit(run_as_main, str(script)).result()


@pytest.mark.parametrize("module", ["", ".nn", ".functional", ".rules", ".models", ".data", ".segment"])
def test_the_manual_has_every_public_name(module):
    words = set(re.findall(r"\w+", text_of("docs/api.md")))
    names = importlib.import_module(f"sparsepool{module}").__all__
    assert {re.sub(r"[124]d$", "3d", name) for name in names} <= words


@pytest.mark.parametrize("name", ["docs/performance.md", "docs/operators.md"])
def test_the_manual_shows_the_measured_figures(name):
    filled = runpy.run_path(str(ROOT / "benchmarks" / "report.py"))["filled"]
    page = text_of(name)
    assert filled(re.sub(r"[\d.]+ ms", "? ms", page)) == page


def anchors_of(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    table = text_of("README.md").partition("## Manual")[2]
    assert set(re.findall(r"\]\((.*?)\)", table)) == set(PAGES[1:])


def test_the_architecture_names_files_that_exist():
    names = set(re.findall(r"`([\w/]+\.(?:py|h|cu|cuh|cpp))`", text_of("docs/architecture.md")))
    files = [*ROOT.glob("*.py"), *(path for top in SOURCES for path in (ROOT / top).rglob("*"))]
    assert names
    assert [name for name in names if "NAME" not in name and not any(f.match(name) for f in files)] == []
