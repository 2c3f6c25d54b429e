"""How an answer is shown: Markdown, reasoning, who guessed each token, and the comparison."""

import math
import re
from pathlib import Path

import pytest
import tiny
from engine.rig import write_costs
from playwright.sync_api import expect
from server.playground.page import LAN, begin, button, copied, ended, message, posts, send, texts
from server.rig import HERMES

from forerun import LLM, SamplingParams

HI = [{"role": "user", "content": "Hi"}]
CODE = "def __init__(self):\n    self.a_b = '<🦙>'"
SPANS = "all => all.map(x => [x.textContent, x.classList[1]])"
# Plays an answer into the page's own view, a piece at a time, with the page's pauses taken out.
STREAM = """async (text) => {
  const { Prose } = await import("./playground/prose.js");
  const [answer, fetching, later] = [{ content: "", reasoning: "", tokens: [] }, fetch, setTimeout];
  const quiet = async () => { do await new Promise(later); while (waiting); };
  let waiting = 0;
  window.setTimeout = (action) => action();
  window.fetch = async (...request) => {
    waiting++;
    const value = await (await fetching(...request)).json();
    waiting--;
    return { ok: true, json: () => value };
  };
  const [streamed, whole] = [new Prose(answer, "content"), new Prose(answer, "content")];
  for (const piece of text.match(/[^]{1,997}/gu)) {
    answer.content += piece;
    streamed.update("growing");
    if (waiting) await quiet();
  }
  for (const prose of [streamed, whole]) {
    prose.update("ended");
    await quiet();
    prose.view.querySelector(".raw").remove();
  }
  return [streamed.view.innerHTML, whole.view.innerHTML];
}"""


def test_code_and_lists_are_rendered_whole_and_can_be_copied_over_plain_http(serve, roomy_folder, visit):
    server = serve(LLM(roomy_folder, threads=1, chat_template=HERMES), allowed_hosts=[LAN])
    text = f"3. **one**\n4. [two](https://page.test/)\n\n```python\n{CODE}\n```\n\n{'12345 ' * 60}end"
    server.say(text)
    page = visit(server, LAN)
    assert not page.evaluate("isSecureContext")
    turn = send(page, "Hi")
    expect(turn.locator("ol[start='3'] > li")).to_have_text(["one", "two"])
    expect(turn.get_by_role("link")).to_have_attribute("rel", "noreferrer")
    expect(turn.locator(".content > p")).to_contain_text("end")
    expect(turn.locator(".content .raw")).to_be_empty()  # no block will be drawn again under a click
    assert int(turn.locator(".figures").text_content().split()[0]) > 256
    assert copied(page, turn, "Copy the code") == CODE
    assert copied(page, turn, "Copy the answer") == text
    with page.expect_download() as download:
        button(page, "Save this chat as a file").click()
    assert Path(download.value.path()).read_text(encoding="utf-8") == f"## You\n\nHi\n\n## tiny\n\n{text}\n"


@pytest.mark.parametrize(
    "text",
    ["```\n" + f"{'x' * 99}\n" * 490, f"{'a ' * 999}\n\n1. b\n\n2. c\n\nd|e\n-|-\nf|🦙\n\n" * 27],
    ids=["one block", "many blocks, and over the limit"],
)
def test_a_streamed_answer_is_parsed_in_linear_work_and_ends_as_a_whole_one_does(server, visit, text):
    page = visit(server)
    parsed = posts(page, "markdown")
    streamed, whole = page.evaluate(STREAM, text)
    assert streamed == whole
    assert (whole.count("<table>"), whole.count("x" * 99)) == (text.count("-|-"), text.count("x" * 99))
    assert len(parsed) > 20
    assert sum(len(body["text"]) for body in parsed) < 16 * len(text)


def test_html_is_shown_as_text_and_reasoning_folds_away(thinker, visit):
    html = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>🦙</b>'
    thinker.say(f"<think>\n{html}\n</think>\n\n{html}\n\n![far](https://page.test/a.png)")
    page = visit(thinker)
    turn = send(page, html)
    expect(turn.get_by_role("link")).to_have_text("far")
    expect(turn.locator(".reasoning")).to_be_hidden()
    turn.locator("summary").click()
    expect(turn.locator(".reasoning p")).to_be_visible()
    for part in (".question", ".reasoning p", ".content p", "#chat-list .quiet"):
        expect(page.locator(part).first).to_have_text(html)
    assert (page.locator(":is(main, nav) :is(img, script, b)").count(), page.title()) == (0, "forerun")


def test_rendered_tokens_keep_the_colour_of_who_guessed_them_until_it_is_hidden(scripted, visit):
    text = "- 🦙 **bcd** `e_f`\n" * 4
    scripted.say(text, text)
    body = {"messages": HI, "return_guesses": True, "stream": True}
    chunks = [x["choices"][0] for _, x in scripted.events("/v1/chat/completions", body)[1:-2]]
    by = [
        (x, chunk["guessed_by"][0] or "nobody") for chunk in chunks for x in chunk["delta"].get("content", "")
    ]
    assert {name for _, name in by} == {"nobody", "lookup"}
    page = visit(scripted)
    turn = send(page, "Hi")
    expect(turn.locator("li code")).to_have_count(4)
    shown = [(x, name[3:]) for piece, name in turn.locator(".token").evaluate_all(SPANS) for x in piece]
    assert [x for x in shown if x[0] in "🦙bcde_f"] == [x for x in by if x[0] in "🦙bcde_f"]
    count = sum(chunk["guessed_by"] == ["lookup"] for chunk in chunks)
    expect(page.locator("#legend li", has_text="Seen in this chat").locator(".count")).to_have_text(
        str(count)
    )

    guessed, clear = turn.locator("code .by-lookup").last, "rgba(0, 0, 0, 0)"
    expect(guessed).not_to_have_css("background-color", clear)
    expect(guessed).to_have_css("box-shadow", "none")  # a line below would hide an underscore
    guessed.hover()
    expect(page.get_by_role("tooltip")).to_contain_text("The same words came earlier in this chat.")
    page.get_by_label("Colour the guessed tokens").uncheck()
    expect(guessed).to_have_css("background-color", clear)


def test_pointing_at_a_token_or_walking_to_it_shows_labelled_chances(reciting, serve, visit):
    server = serve(reciting("\nabc", chat_template=tiny.TEMPLATE))
    expected = server.llm.chat(HI, SamplingParams(max_tokens=3, temperature=0, logprobs=5)).logprobs
    page = visit(server, temperature=0, max_tokens=3)
    turn, tip = send(page, "Hi"), page.get_by_role("tooltip")
    expect(turn.locator("p > .token")).to_have_count(3)
    turn.locator(".token").nth(2).hover()
    expect(tip.locator(".chosen td").first).to_have_text("c")
    expect(tip.locator("th")).to_have_text(["Choices here", "Chance", "Log-probability"])
    shown = [float(text) for text in tip.locator("td:last-child").all_text_contents()]
    assert shown == pytest.approx(list(expected[2].top.values()), abs=0.0051)
    expect(tip.locator(".chosen")).to_contain_text(f"{100 * math.exp(expected[2].logprob):.1f}%")
    turn.locator(".content").press("ArrowRight")
    expect(tip.locator("caption")).to_have_text("Not guessedThe model took a whole step to write it.")
    page.keyboard.press("ArrowRight")
    expect(tip.locator(".chosen td").first).to_have_text("b")
    page.keyboard.press("Escape")
    expect(tip).to_be_hidden()


def test_one_prompt_compared_three_times_takes_the_same_steps(serve, tiny_folder, tmp_path, visit):
    llm = LLM(tiny_folder, threads=1, draft_costs=write_costs(tmp_path))
    prompt = "one two three " * 5
    new = llm.chat([{"role": "user", "content": prompt}], SamplingParams(max_tokens=60, temperature=0))
    assert new.stats.accepted
    page = visit(serve(llm), temperature=0, max_tokens=60)
    asked = posts(page)
    for _ in range(3):
        verdict = send(page, prompt, "Compare").locator(".verdict")
        expect(verdict).to_contain_text(re.compile(r"The same text, token for token\. Speculation ran at \d"))
        steps = [f"on: {new.stats.steps - 1} steps", f"off: {len(new.token_ids) - 1} steps"]
        expect(verdict.locator(".time > :first-child")).to_have_text(steps)
    assert [(texts(x), x["cold_start"]) for x in asked] == [([prompt], True)] * 6


def test_a_comparison_has_the_server_to_itself_and_would_say_if_the_texts_differed(scripted, steps, visit):
    scripted.say("one", "two")
    page = visit(scripted)
    begin(page, "Hi", "Compare")
    button(page, "New chat").click()
    message(page).fill("Meanwhile")
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("An answer is still being written")
    expect(message(page)).to_have_value("Meanwhile")
    button(page, "Hi").click()
    steps.release(1000)
    expect(ended(page).locator(".verdict")).to_contain_text("The texts differ.")
