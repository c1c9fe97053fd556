"""A MkDocs hook that brings into the site what the manual links to outside docs/.

The pages link to the repository's files as a git host expects. The README becomes the site's
first page, and each other file that is linked becomes a page under source/.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parents[2]
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, uri in _PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(_ROOT / path)))
    linked = {
        _resolve(link, page.src_uri)
        for page in files.documentation_pages()
        for link in _LINK.findall(page.content_string)
    }
    for path in sorted(linked):
        if _uri(path).startswith("source/") and (_ROOT / path).is_file():
            language, text = Path(path).suffix.lstrip("."), (_ROOT / path).read_text()
            head = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`"
            content = f"{head}\n\n`````{language}\n{text}\n`````\n"
            files.append(File.generated(config, _uri(path), content=content))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri

    def relink(link: re.Match[str]) -> str:
        return posixpath.relpath(_uri(_resolve(link[0], here)), posixpath.dirname(here) or ".")

    return markdown if here.startswith("source/") else _LINK.sub(relink, markdown)


def _resolve(link: str, page_uri: str) -> str:
    """The path in the repository of what a page links to."""
    folder = "" if page_uri in _PAGES.values() else posixpath.dirname(f"docs/{page_uri}")
    return posixpath.normpath(posixpath.join(folder, link))


def _uri(path: str) -> str:
    """Where a file of the repository is in the site."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _PAGES.get(path, f"source/{path}.md")
