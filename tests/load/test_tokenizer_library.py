import json

import pytest

from forerun.errors import ForerunError
from forerun.load.tokenizer_library import parse


@pytest.mark.parametrize("sort_keys", [False, True])  # as its `to_str` writes, and its `save`
def test_a_file_that_tokenizers_1_saved_is_refused_with_the_fix(sort_keys):
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": [], "byte_level": True}
    saved = {"version": "2.0", "added_tokens": [], "piece_normalizer": None, "model": model}
    with pytest.raises(ForerunError, match=r'saved by tokenizers 1.*pip install "tokenizers>=1"'):
        parse(json.dumps(saved, indent=2, sort_keys=sort_keys), "tokenizer.json")
