import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from ceiling_scout.cli.main import build_app

ROOT = Path(__file__).parents[1]
TABLES = runpy.run_path(str(ROOT / "benchmarks" / "tables.py"))
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS = [block for page in PAGES for block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())]
SHOWN = [text for _, text in BLOCKS if re.match(r"\$ ceiling-scout .*\n[^$]", text)]
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()

# Each of the guide's files lies in a folder that is added to its package, as if it had been saved there.
USE_THE_ADDITIONS = """
import importlib, sys
from pathlib import Path
import torch
from rewriting import applies
from ceiling_scout.optimizer.pipeline import PIPELINE
PIPELINE.insert(0, "one-addcmul")
for package in ("costs", "analysis.findings", "optimizer.passes"):
    importlib.import_module(f"ceiling_scout.{package}").__path__.append(f"{sys.argv[1]}/{package.replace('.', '/')}")
from ceiling_scout.costs import count
from ceiling_scout.schema.calls import Call, Tensor
from ceiling_scout.analysis.distributed import report_trace
from ceiling_scout.analysis.settings import Settings

cost = count(Call("audio::snake", (Tensor((10, 8), "float32"), Tensor((8,), "float32"))))
assert (cost.flops, cost.bytes) == (400, 672)
report = report_trace(Path("traces/bert_written_out_attention.json.gz"), None, Settings())
assert "slow-copy" in [finding.code for finding in report.findings]
assert applies("one-addcmul", lambda x, y: x + x * y, torch.randn(64, 64), torch.randn(64, 64))
assert not applies("one-addcmul", lambda x, y: (z := x * y) + z.sin(), torch.randn(64, 64), torch.randn(64, 64))
"""


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", TABLES["pages"](), ids=lambda page: page.name)
def test_tables_match_the_results_and_links_lead_somewhere(page):
    text = page.read_text()
    assert TABLES["up_to_date"](text) == text, "run benchmarks/tables.py"
    prose = re.sub(r"(?s)```.*?```", "", text)
    links = [link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in link]
    links = [(page.parent / (target or page.name), anchor) for target, _, anchor in links]
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchor not in anchors(path)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"docs/{page.name}" not in readme] == []


def test_every_command_is_one_that_the_program_accepts():
    commands = typer.main.get_group(build_app()).commands
    pattern = r"(?m)(?:^(?:\$ |Next: )?ceiling-scout|-m ceiling_scout) (.*)"
    lines = [line for _, text in BLOCKS for line in re.findall(pattern, text)]
    assert len(lines) > 50
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        commands[name].make_context(line, words)  # raises on an unknown flag, a missing argument or a bad value


@pytest.mark.parametrize("text", SHOWN, ids=lambda text: text.split()[2])
def test_shown_output_is_what_the_command_prints(cli, text):
    command, _, shown = text.partition("\n")
    printed = "".join(cli(*shlex.split(command)[2:], cwd=ROOT, env={"COLUMNS": "100"}).stdout.split())
    assert [part for part in re.split(r"\.\.\.|\n", shown) if "".join(part.split()) not in printed] == []


def test_the_architecture_guide_has_the_real_layers_and_files():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    table = ARCHITECTURE.partition("| Folder |")[2].partition("\n\n")[0]
    folders = [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)", row.split("|")[1])]
    assert folders == settings["tool"]["importlinter"]["contracts"][0]["layers"][::-1]
    paths = [path for path in re.findall(r"`(\w+/[\w/.]+)`", ARCHITECTURE) if "NAME" not in path]
    assert [
        path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "src/ceiling_scout"))
    ] == []


def test_the_architecture_guides_additions_work(tmp_path):
    for path, code in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", ARCHITECTURE):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(code)
    subprocess.run([sys.executable, "-c", USE_THE_ADDITIONS, tmp_path], cwd=ROOT / "tests", check=True)
