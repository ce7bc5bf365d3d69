"""Every Python example in the manual runs, and every relative link leads somewhere."""

import re

import pytest

from tests.processes import ROOT, finish, start

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def script_of(page):
    """The page with all but its Python blocks blanked, so that a traceback gives the page's own line numbers."""
    lines, inside = [], False
    for line in text_of(page).splitlines():
        lines.append(line if inside and line != "```" else "")
        inside = line == "```python" or (inside and line != "```")
    return "\n".join(lines)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in text_of(page)])
def test_examples_run(page, tmp_path):
    """Each page has a process of its own, since examples register backends and providers."""
    (tmp_path / "page.py").write_text(script := script_of(page), encoding="utf-8")
    assert script.strip(), "a ```python fence must start its line"
    finish(start("import runpy; runpy.run_path('page.py', run_name='__main__')", cwd=tmp_path, TMPDIR=tmp_path))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken
