"""Every relative link in README.md and docs/ leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).resolve().parent.parent

_FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
_CODE = re.compile(r"`[^`\n]*`")
# As in [text](target), [name]: target, and HTML's href and src.
_LINK = re.compile(r"""\]\(<?([^)\s>]+)|^\[[^\]]+\]: +(\S+)|\b(?:href|src)="([^"]+)""", re.MULTILINE)


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ +(.+?) *$", prose(page), re.MULTILINE):
        text = re.sub(r"\]\(.*?\)", "", heading)
        anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links(page):
    return ["".join(groups) for groups in _LINK.findall(_CODE.sub("", prose(page)))]


def broken_links(page):
    for link in links(page):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        names_heading = parts.fragment and target.suffix == ".md"
        if not target.exists() or (names_heading and unquote(parts.fragment) not in anchors(target)):
            yield link


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# `--a-flag`, twice\n## Same\n## Same\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#--a-flag-twice", "other.md#same-1", "#own", "https://example.com/absent"]
    bad = ["absent.md", "absent.png", "other.md#own", "other.md#comment", "#same"]
    page = tmp_path / "page.md"
    page.write_text("# Own\n`[code](no.md)` " + " ".join(f"[two\n`lines`]({link})" for link in good + bad))
    assert list(broken_links(page)) == bad


def test_every_link_resolves():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    assert [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)] == []


def test_the_readme_links_to_every_page():
    linked = {urlsplit(link).path for link in links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - linked == set()
