import json
from collections import Counter

import pytest

from forerun import ForerunError
from forerun.measure.prompts import Prompt, chosen_prompts, read_prompts
from forerun.measure.settings import DraftingSettings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_forms_are_read_whatever_the_encoding_and_line_endings(tmp_path, encoding):
    first = json.dumps({"category": "chat", "turns": ["é\u2028b", "later"]}, ensure_ascii=False)
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(f'{first}\r\n \r\n{{"prompt": "c", "prediction": "d"}}'.encode(encoding))
    assert read_prompts(str(path)) == [Prompt("chat", "é\u2028b", None, 1), Prompt("other", "c", "d", 3)]


@pytest.mark.parametrize(
    "line",
    ["{", "[]", '{"turns": []}', '{"turns": "a"}', '{"prompt": " "}', '{"prompt": "a", "category": 1}'],
)
def test_a_faulty_line_is_named(tmp_path, line):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "a"}\n\n' + line)
    with pytest.raises(ForerunError, match="line 3 of"):
        read_prompts(str(path))


def test_tasks_are_filtered_and_cut_to_their_first_prompts():
    every = read_prompts("builtin")
    assert Counter(prompt.task for prompt in every)["repeat"] == 4
    chosen = chosen_prompts(DraftingSettings(prompts="builtin", task=["repeat, math"], per_task=2))
    assert chosen == [x for task in ("math", "repeat") for x in [y for y in every if y.task == task][:2]]


def test_an_unknown_task_gets_the_list_of_tasks():
    with pytest.raises(ForerunError, match="no task 'maths'; it has chat, "):
        chosen_prompts(DraftingSettings(prompts="builtin", task=["maths"]))
