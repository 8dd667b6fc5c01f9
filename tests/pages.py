"""The Python examples on a page of the manual."""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    return blocks


def write_page(page, folder):
    script = folder / "reader.py"
    script.write_text("\n".join(examples(page)))
    return script


def run_page(page, folder):
    """Runs them as one script, as a reader would, and returns its names."""
    return runpy.run_path(str(write_page(page, folder)), run_name=Path(page).stem)
