"""The code in the docs, for tests to run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
