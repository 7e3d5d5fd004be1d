"""The runner accepts a page that works, and refuses each kind of page that does not."""

from pathlib import Path

import pytest
from runner import Installation, PageError, run_page

WORKING = r"""
```console
$ cat a.txt
first
$ word=kept
```

- In a list:

  ```text title="a.txt"
  first
  ```

```text title="a.txt"
second
```

```sh
false
```

<!-- exit 3 -->
```console
$ cat a.txt
second
$ echo "$word" \
    1 2 3 >&2; (exit 3)
...
kept ... 3
```
"""


def run(markdown: str, installation: Installation, folder: Path) -> None:
    page = folder / "page.md"
    page.write_text(markdown)
    run_page(page, installation, folder)


def test_a_working_page_passes(installation: Installation, tmp_path: Path) -> None:
    run(WORKING, installation, tmp_path)
    assert (tmp_path / "project" / "a.txt").read_text() == "second\n"


@pytest.mark.parametrize(
    ("markdown", "problem"),
    [
        ("```sh\ntrue\n```", "has no console block"),
        ("```console\n$ false\n$ true\n```", "status is 1, not 0"),
        ("<!-- exit 1 -->\n```console\n$ true\n```", "status is 0, not 1"),
        ("<!-- exit 1 -->\n```console\n$ false\n$ false\n```", "status is 1, not 0"),
        ("```console\n$ echo 100\n10\n```", "not printed"),
        ("```console\n$ seq 2\n2\n1\n```", "not printed"),
        ("```console\n$ seq 2\n1\n1\n```", "not printed"),
        ("```python\n# examples/new.py\n```\n```console\n$ true\n```", "into the repository"),
    ],
)
def test_a_wrong_page_fails(
    markdown: str, problem: str, installation: Installation, tmp_path: Path
) -> None:
    with pytest.raises(PageError, match=problem):
        run(markdown, installation, tmp_path)
