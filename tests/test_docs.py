"""The manual's examples run, its links and paths lead somewhere, and it leaves out no step.

The ```python blocks of a page run from top to bottom as one script, on the simulator. A block that
opens with ```python fragment is a sketch, and is left out. A block whose first line is
`# From PATH` is part of a file that the script wrote, with `...` for whatever it leaves out.
"""

import doctest
import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import pytest

import looptir as lt
from looptir.schedule.trace.steps import STEP_NAMES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LISTING = re.compile(r"^```text\n# From (\S+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL = re.compile(r"^(?:import|from) (?:looptir\.)?(torch|dask|distributed|cupy)\b", re.M)


def script_of(text):
    """The examples on their own lines, up to the first that needs a package which is missing."""
    script = ""
    for block in (block for block in BLOCK.finditer(text) if block[1] == "python"):
        if not all(map(find_spec, OPTIONAL.findall(block[2]))):
            break
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@each([page for page in PAGES if script_of(page.read_text("utf-8"))])
def test_the_examples_run(page, tmp_path):
    path = tmp_path / f"{page.stem}_examples.py"
    path.write_text(script_of(page.read_text("utf-8")), "utf-8")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "LOOPTIR_SIMULATE": "1", "PYTHONPATH": paths}
    command = [sys.executable, path]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"line numbers are those of {page.name}:\n{done.stderr}"
    for pattern, listing in LISTING.findall(page.read_text("utf-8")):
        (written,) = tmp_path.glob(pattern)
        text = written.read_text("utf-8")
        assert is_part_of(listing, text), f"{written.name} is now:\n{text}"


def is_part_of(listing, text):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(f"...{listing.strip()}...", text, flags)


def test_a_listing_may_skip_lines_but_not_change_or_reorder_them():
    text = "for k in range(4):\n    load()\n    wait(1)\nwait(0)\n"
    assert is_part_of("    load()\n    ...\nwait(0)\n", text)
    for stale in ("load()\nwait(0)", "wait(2)", "wait(0)\n...\nload()"):
        assert not is_part_of(stale, text)


def test_examples_keep_their_lines_and_fragments_are_left_out():
    text = "a\n```python\nx = 1\n```\n```python fragment\n?\n```\n```python\ny = 2\n```\n"
    assert script_of(text).split("\n") == ["", "", "x = 1", *[""] * 5, "y = 2", ""]


def prose_of(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).replace(" ", "-").lower() for heading in headings}


@each(PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^):\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


@each([page for page in PAGES if page.stem != "CHANGELOG"])
def test_paths_and_commands_name_files_that_exist(page):
    text = page.read_text("utf-8")
    roots = (ROOT, ROOT / "looptir", ROOT / "looptir" / "lowering")
    folders = {path.name for root in roots for path in root.glob("*/")}
    paths = [
        path for path in re.findall(r"`([\w./]+/[\w.]*)`", text) if Path(path).parts[0] in folders
    ]
    paths += [name.replace(".", "/") for name in re.findall(r"-m (\w+\.[\w.]+)", text)]
    missing = [
        path
        for path in paths
        if not any((root / f"{path}{end}").exists() for root in roots for end in ("", ".py"))
    ]
    assert not missing


def test_the_index_links_to_every_page():
    index = ROOT / "docs" / "index.md"
    linked = {
        (index.parent / link).resolve() for link in re.findall(r"\]\((.*?)\)", prose_of(index))
    }
    assert set(PAGES) - linked == {index, ROOT / "README.md"}


@pytest.mark.parametrize(
    "results, suite",
    [
        ("gemm", "headline"),
        ("tuning", "products"),
        ("tuning", "convolutions"),
        ("attention", "forward"),
        ("attention", "causal"),
    ],
)
def test_the_headline_figures_are_those_of_the_stored_results(results, suite):
    stored = json.loads((ROOT / "benchmarks" / "results" / f"{results}.json").read_text("utf-8"))
    cases = stored["suites"][suite]
    ratio = geometric_mean(case["peer_microseconds"] / case["microseconds"] for case in cases)
    assert f"{ratio:.2f}× cu" in " ".join(prose_of(ROOT / "README.md").split())
    assert f"**{ratio:.3f}×" in prose_of(ROOT / "docs" / "reference" / "benchmarks.md")


def test_the_indexes_leave_nothing_out():
    def named_in(name):
        return set(re.findall(r"`(\w+)", prose_of(ROOT / "docs" / "reference" / name)))

    steps = {name for name in dir(lt.Schedule) if name in STEP_NAMES}
    assert steps and not steps - named_in("primitives.md")
    assert not set(lt.__all__) - named_in("api.md")
