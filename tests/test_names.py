import ast
from collections import Counter
from pathlib import Path

import forerun


def test_no_two_classes_share_a_name():
    trees = [ast.parse(x.read_bytes()) for x in Path(forerun.__file__).parent.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert names["LLM"] == 1
    assert [name for name, count in names.items() if count > 1] == []
