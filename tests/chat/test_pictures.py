"""Pictures through chat templates, and through the Python API."""

import asyncio
import io
from types import SimpleNamespace

import pytest
import tiny
from PIL import Image
from server.rig import HERMES
from vision import SMOLVLM, drawn, seeing_folder, their_inputs, their_processor

from forerun import LLM, ForerunError, SamplingParams
from forerun.chat import ChatFormat, Conversation, tool_call
from forerun.chat.template import chat_template
from forerun.errors import ContextOverflowError
from forerun.load.picture import Picture
from forerun.models import open_checkpoint, record_vision

PARAMS = SamplingParams(temperature=0, max_tokens=2, logprobs=0, ignore_eos=True)
ONE, TWO = drawn(1), drawn(2, 30, 50)
# As Qwen's does, it writes tokens around the placeholder. As Mistral's does, it makes text of any result.
WRAPPING = HERMES.replace(
    "\n{{ message.content }}{% for call",
    "\n{% if message.content is string %}{{ message.content }}{% else %}{% for x in message.content %}"
    "{{ '(<image>)' if x.type == 'image' else x.text }}{% endfor %}{% endif %}{% for call",
)
CALLS = {"role": "assistant", "tool_calls": [tool_call(name, "look", {}) for name in "ab"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_folder(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1, draft="off", context=200) as loaded:
        yield loaded


def user(*parts):
    return {"role": "user", "content": list(parts)}


def result(call, *parts):
    return {"role": "tool", "tool_call_id": call, "content": list(parts)}


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def bits(output):
    return [x.logprob for x in output.logprobs]


def their_ids(folder, messages):
    images = [x for message in messages for x in message["content"] if not isinstance(x, str)]
    typed = [
        x
        | {
            "content": [
                {"type": "text", "text": y} if isinstance(y, str) else {"type": "image"} for y in x["content"]
            ]
        }
        for x in messages
    ]
    processor = their_processor(folder)
    text = processor.tokenizer.apply_chat_template(
        typed, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    return their_inputs(processor, text, images)["input_ids"][0].tolist()


def test_the_ids_are_those_of_transformers_on_smolvlm():
    answer, wide = {"role": "assistant", "content": ["A cat."]}, drawn(3, 300, 20)
    system = {"role": "system", "content": ["Be brief."]}
    messages = [system, user(wide, "What is it?"), answer, user("And\n", drawn(4, 10, 90), wide, "\nthese?")]
    checkpoint = open_checkpoint(SMOLVLM)
    vision = record_vision(checkpoint)
    unloaded = SimpleNamespace(name="SmolVLM", vision=lambda: vision)  # ids need no weights
    chat = ChatFormat(chat_template(checkpoint, None), engine=unloaded)
    assert chat.encode(Conversation(messages=messages)) == their_ids(checkpoint.folder, messages)


def test_a_path_bytes_and_a_pillow_image_give_one_answer_and_another_picture_another(llm, tmp_path):
    ONE.save(path := tmp_path / "one.png")
    wanted = llm.chat([user(ONE, "What?")], PARAMS)
    assert wanted.stats.prompt_tokens == len(llm.tokenize([user(ONE, "What?")]))
    forms = [path, png(ONE), Image.open(path), {"type": "image", "image": str(path)}]
    forms += [{"type": "image", "image": ONE}, {"type": "image_url", "image_url": {"url": path.as_uri()}}]
    *same, other = llm.chat_many([[user(x, "What?")] for x in (*forms, drawn(9))], PARAMS)
    assert list(map(bits, same)) == [bits(wanted)] * len(forms)
    assert bits(other) != bits(wanted)
    *_, last = llm.stream([user(path, "What?")], PARAMS)
    assert bits(last.output) == bits(asyncio.run(llm.achat([user(path, "What?")], PARAMS))) == bits(wanted)
    assert bits(llm.chat([user(path, "What?")], PARAMS, thinking="auto")) == bits(wanted)


def test_the_ids_of_a_chat_with_pictures_are_no_prompt(llm):
    with pytest.raises(ForerunError, match="cannot hold the picture itself; send the messages as a chat"):
        llm.generate(llm.tokenize([user(ONE, "What?")]), PARAMS)
    assert len(llm.generate("<image> is a tag", PARAMS).token_ids) == 2


def test_text_that_spells_a_placeholder_stays_text(llm):
    [placeholder] = llm.tokenize("<image>")
    rows = llm.tokenize([user(ONE)]).count(placeholder)
    spelled = llm.tokenize(
        [user("<image> <ima", ONE, "ge><image>"), {"role": "assistant", "content": "<image>"}]
    )
    assert spelled.count(placeholder) == rows == 20
    assert "<image> <ima<fake" in llm.detokenize(spelled)


def test_results_keep_their_pictures_when_they_are_put_in_the_order_of_their_calls(folder):
    late, early = result("b", "B", TWO, {"type": "audio"}), result("a", ONE, "A")
    with LLM(folder, threads=1, draft="off", chat_template=WRAPPING) as llm:
        conversation = Conversation(messages=[user("Hi", TWO), CALLS, late, early])
        shown, turn = llm._chat.format.render(conversation), llm._chat.format.prepare(conversation, PARAMS)
    assert "Hi(<image>)" in shown
    assert 0 < shown.index("<tool_response>\n(<image>)A\n") < shown.index("B(<image>)[audio left out")
    assert [x.source.size for x in turn.tokens.pictures] == [TWO.size, ONE.size, TWO.size]


def test_a_template_with_no_tools_shows_a_results_picture_as_the_users(folder):
    with LLM(
        folder,
        threads=1,
        draft="off",
        chat_template=WRAPPING.replace("== 'tool' %}", "== 'tool' %}{% elif false %}"),
    ) as llm:
        shown = llm._chat.format.render(Conversation(messages=[user("Hi"), CALLS, result("a", "A", ONE)]))
    assert "<|im_start|>user\n<tool_response>\nA(<image>)\n</tool_response>" in shown


def test_old_turns_are_dropped_by_their_pictures_tokens_and_nothing_is_decoded(llm, monkeypatch):
    monkeypatch.setattr(Picture, "image", property(lambda self: pytest.fail("it was decoded")))
    turns = [
        x for n in range(9) for x in (user(png(drawn(100 + n))), {"role": "assistant", "content": "Yes"})
    ]
    messages = [*turns, user("So?")]
    assert llm._chat.trimmed(messages, {}, len(llm.tokenize(messages[-5:]))) == messages[-5:]
    with pytest.raises(ContextOverflowError, match=f"has {len(llm.tokenize(messages))} tokens"):
        llm.chat(messages, PARAMS)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user(ONE), user("and", png(TWO)[:-40])], "picture 2 is damaged"),
        ([user(*[ONE] * 101)], "there are 101 pictures, and the limit is 100"),
        ([{"role": "system", "content": [ONE]}, user("Hi")], "message 0 has a picture, which only a user"),
        ([user("Hi") | {"images": [ONE]}], "message 0 has images, which only Ollama's routes read"),
        ([user({"type": "image"})], "picture 1 has no data"),
        ([user({"type": "image", "image": 5})], "must be a path, bytes or a Pillow image, not int"),
        ([user({"type": "image", "url": "http://127.0.0.1:1/a.png"})], "is a URL; download it"),
        ([user(ONE, {"type": "input_audio"})], "message 0 has a part of type 'input_audio'"),
        ([user(Image.new("F", (2, 2)))], "picture 1 holds floats"),
    ],
)
def test_a_bad_picture_is_named(llm, messages, cause):
    with pytest.raises(ForerunError, match=cause):
        llm.chat(messages, PARAMS)


def test_a_model_or_a_template_that_reads_none_says_why(folder, tiny_folder, caplog):
    for source, cause in ((tiny_folder, "text alone"), (folder, "its chat template does not show them")):
        with LLM(source, threads=1, draft="off", chat_template=tiny.TEMPLATE) as blind:
            with pytest.raises(ForerunError, match=f"reads no pictures: .*{cause}"):
                blind.chat([user(ONE)], PARAMS)
            noted = blind.tokenize([user("Hi"), CALLS, result("a", {"type": "image", "image": ONE})])
            assert "[image left out" in blind.detokenize(noted)
            assert f"{cause}; those in tools' results are left out" in caplog.text
