"""Whatever the manual points to is there: pages, headings, source files and Python names."""

import pkgutil
import re
import tomllib

import pytest

from tests.manual.pages import PAGES, ROOT, prose


def links(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    return re.findall(r"\]\((?!https?:)([^)]+)\)", without_code)


def anchors(page):
    """As GitHub makes them: in lower case, with no punctuation, and hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = (ROOT / page).parent / file if file else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(target))


def resolves(dotted_name):
    try:
        pkgutil.resolve_name(dotted_name)
    except (ImportError, AttributeError):
        return False
    return True


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_source_paths_that_a_page_names_exist(page):
    text = (ROOT / page).read_text()
    paths = re.findall(r"(?<![\w/.-])(?:rtl|hccl_compiler|sim|tests|docs)/\w[\w./*-]*[\w*]", text)
    assert [path for path in paths if not any(ROOT.glob(path))] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_python_names_that_a_page_gives_exist(page):
    names = re.findall(r"`((?:rtl|hccl_compiler|sim)(?:\.\w+)+)[`(]", prose(page))
    assert [name for name in names if not resolves(name)] == []


def test_the_tests_that_the_manual_names_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    named = {name for page in PAGES for name in re.findall(r"`(test_\w+)`", prose(page))}
    assert named
    assert named - set(re.findall(r"def (test_\w+)\(", sources)) == set()


def test_the_readme_links_every_page():
    assert set(PAGES) - {link.partition("#")[0] for link in links("README.md")} == {"README.md"}


def test_the_map_of_the_code_has_the_layers_that_lint_enforces():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    [layers] = [each["layers"] for each in contracts["contracts"] if each.get("containers")]
    enforced = [set(re.findall(r"\b[a-z]\w*", layer)) for layer in layers]  # not the private ones
    rows = re.findall(r"^\| (`sim/.*?) \|", prose("docs/contributing.md"), re.MULTILINE)
    assert [set(re.findall(r"sim/(\w+)", row)) for row in rows] == list(filter(None, enforced))
