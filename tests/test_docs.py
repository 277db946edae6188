"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys

import pytest

from piecework.cli import app
from tests.support.commands import ROOT, dev, require_model, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = {path.read_text().strip() for path in (ROOT / "examples").glob("*.py")}
# These run until they are stopped or need a node's folder, and have tests of their own. Here they
# are only parsed.
SERVERS = ("backup", "restore", "dev", "gateway", "keeper", "node", "worker")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [command for command in words if command[:1] == ["piecework"]]


def programs(page):
    """A block that quotes a file of examples/ is run by that file's test."""
    return [b for b in blocks(page, "python") if not any(e.endswith(b.strip()) for e in EXAMPLES)]


def links(page):
    """Return the path and the anchor of each link that stays in the repository."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    require_model()
    folder = tmp_path_factory.mktemp("docs") / "dev"
    with dev(folder):
        yield folder


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [p for p in PAGES if programs(p) or commands(p)], ids=name)
def test_the_examples_run(page, deployment):
    runnable = []
    for command in commands(page):
        app.parse_args(command[1:], exit_on_error=False)
        if command[1] not in SERVERS:
            runnable.append(command)
    # After the commands, which may count on the first automation's id being 1.
    runnable += [(sys.executable, "-c", program) for program in programs(page)]
    for command in runnable:
        done = run(*command, cwd=ROOT, PIECEWORK_DEPLOYMENT=deployment)
        assert done.returncode == 0, f"{command}\n{done.stderr}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "SECURITY.md", ROOT / "CHANGELOG.md"], ids=name)
def test_the_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", [ROOT / "SECURITY.md", ROOT / "docs" / "faults.md"], ids=name)
def test_a_test_that_is_cited_exists(page):
    cited = re.findall(r"\[([^]]+)\]\(([./]*tests/[^)]+\.py)\)", page.read_text())
    assert cited
    for words, path in cited:
        assert f"def test_{words.replace(' ', '_')}(" in (page.parent / path).read_text(), words


def test_the_index_lists_every_page():
    listed = {
        (index.parent / path).resolve()
        for index in PAGES
        if index.name == "README.md"
        for path, _ in links(index)
    }
    assert [name(page) for page in PAGES[1:] if page not in listed] == []
