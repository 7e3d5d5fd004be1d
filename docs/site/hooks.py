"""MkDocs hooks that lay the site out as the repository is, so that the same links work in both.

A link to a source file or a folder leads to a page that shows it. A link to anything that git does
not have is a warning, which fails the build.
"""

import logging
import posixpath
import re
import subprocess
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
HEADERS = "C++ headers"  # The name of their section in mkdocs.yml.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\(([^)#:\s]+)(?=[#)])", re.DOTALL)
TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)
log = logging.getLogger("mkdocs.hooks")


def unescape_bars(code: re.Match[str]) -> str:
    return code[0].replace("\\|", "|")


class Repository:
    """Makes the site's files from those of the repository."""

    def __init__(self, config: MkDocsConfig) -> None:
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        listed = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
        self.paths = {path for path in listed if (ROOT / path).is_file()}
        self.config = config
        self.files: dict[str, File] = {}

    def add_page(self, path: str, markdown: str) -> None:
        def relink(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0]
            folder = posixpath.dirname(path) or "."
            target = self.add(posixpath.normpath(f"{folder}/{match[1]}"))
            if not target:
                log.warning(f"{path} links to {match[1]}, which is not in the repository")
                return match[0]
            return f"]({posixpath.relpath(target, folder)}"

        # GitHub wants a backslash before a bar in a table's code, and MkDocs would show it.
        markdown = TABLE_ROW.sub(lambda row: CODE_OR_LINK.sub(unescape_bars, row[0]), markdown)
        file = self.files[path] = File.generated(self.config, path, content="")
        file.content_string = CODE_OR_LINK.sub(relink, markdown)

    def add(self, path: str) -> str | None:
        """Adds a file or a folder, with all that it links to, and returns its place on the site."""
        inside = sorted(other for other in self.paths if other.startswith(f"{path}/"))
        if path not in self.paths and not inside:
            return None
        source = ROOT / path
        is_code = source.suffix not in (".md", ".png", ".svg")
        place = f"{path}.md" if is_code else path
        if place in self.files:
            return place
        title = f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n"
        if inside:
            names = (posixpath.relpath(other, source.parent.relative_to(ROOT)) for other in inside)
            self.add_page(place, title + "".join(f"- [`{name}`]({name})\n" for name in names))
        elif is_code:
            code = f"{title}````{source.suffix[1:]}\n{source.read_text()}````\n"
            self.files[place] = File.generated(self.config, place, content=code)
        elif source.suffix == ".md":
            self.add_page(place, source.read_text())
        else:
            self.files[place] = File.generated(self.config, place, abs_src_path=str(source))
        return place


def list_headers(nav: list[dict[str, object]], pages: list[File]) -> None:
    for section in nav:
        for title, entries in section.items():
            if title == HEADERS:
                section[title] = [page.src_uri for page in pages]
            elif isinstance(entries, list):
                list_headers(entries, pages)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    repository = Repository(config)
    for path in sorted(repository.paths):
        if re.fullmatch(r"(docs/|docs/site/)?[^/]+\.md", path):
            repository.add(path)

    # Of MkDoxy's many pages, the site has the one for each header, under the header's name.
    headers = []
    for file in files:
        if file.src_uri.endswith("_8hpp.md") and "\n## " in file.content_string:
            page = file.content_string.strip()
            name = page.partition("\n")[0].removeprefix("# ")
            headers.append(File.generated(config, f"rankwise/{name}.md", content=page))
    headers.sort(key=lambda file: (file.src_uri.count("/"), file.src_uri))
    list_headers(config.nav, headers)

    assets = [file for file in files if not file.is_documentation_page()]
    return Files([*assets, *repository.files.values(), *headers])
