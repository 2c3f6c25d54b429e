"""The manual's Python examples run."""

import re
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{n}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for n, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_prints_something(code, capsys):
    exec(re.sub(r"HuggingFaceTB/[\w.-]+", tiny.REAL, code), {})
    assert capsys.readouterr().out.strip()
