"""The playground, in a real browser."""

import math
import re
import shutil
import threading
from collections import Counter

import pytest
import tiny
from playwright.sync_api import expect, sync_playwright
from server.rig import wait_for

from forerun import SamplingParams
from forerun.engine.step import EngineCore

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
HI = [{"role": "user", "content": "Hi"}]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def visit(browser):
    """Every visit must ask nothing of another origin, and break neither a script nor the page's policy."""
    context, urls, faults, origins = browser.new_context(), [], [], []

    def visit(server, **settings):
        page = context.new_page()
        origins.append(f"{server.url}/")
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.goto(server.url)
        for label, value in settings.items():
            page.get_by_label(label.replace("_", " ")).fill(str(value))
        return page

    yield visit
    context.close()
    assert urls
    assert [url for url in urls if not url.startswith(tuple(origins))] == faults == []


def begin(page, text, button="Send"):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name=button).click()


def send(page, text, button="Send"):
    begin(page, text, button)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator("article").last


def test_among_many_models_the_page_takes_the_first_or_the_one_in_its_address(
    serve_many, tiny_folder, kin_folder, visit
):
    server = serve_many({"first": tiny_folder, "org/kin": kin_folder})
    page = visit(server)
    expect(page.locator("#model")).to_have_text("first")
    page.goto(f"{server.url}/?model=org/kin")
    expect(page.locator("#model")).to_have_text("org/kin")
    page.get_by_label("max tokens").fill("4")
    send(page, "Hi")
    assert [x.entry.name for x in server.host.loaded()] == ["org/kin"]


def test_a_chat_shows_the_librarys_text_and_keeps_its_history(server, visit):
    page, messages = visit(server, seed=5, temperature=0.9, max_tokens=12, system_prompt="Be brief."), []
    expect(page.locator("#model")).to_have_text("tiny")
    messages.append({"role": "system", "content": "Be brief."})
    for question in ("Hi", "More"):
        messages.append({"role": "user", "content": question})
        expected = server.llm.chat(messages, SamplingParams(max_tokens=12, temperature=0.9, seed=5)).text
        assert send(page, question).locator(".text").text_content() == expected
        messages.append({"role": "assistant", "content": expected})
    expect(page.locator(".figures").last).to_contain_text("seed 5")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_text_and_speed_show_before_the_answer_ends_and_stop_cancels_it(scripted, visit, monkeypatch):
    allowed, step = threading.Semaphore(0), EngineCore.step
    monkeypatch.setattr(EngineCore, "step", lambda engine: allowed.acquire() and step(engine))
    scripted.say("abcdefghijklmnopqrstuvwxyz")
    page = visit(scripted)
    page.get_by_label("Speculation").uncheck()
    try:
        begin(page, "Hi")
        for shown in ("a", "ab", "abc"):
            allowed.release()
            expect(page.locator(".text")).to_have_text(shown)
        expect(page.locator("#speed")).to_have_text(re.compile(r"^\d+\.\d$"))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".figures")).to_contain_text("stopped")
        wait_for(lambda: not scripted.workload.load)
    finally:
        allowed.release(1000)


def test_tokens_are_coloured_and_counted_by_who_guessed_them(scripted, visit):
    text = "abcdefg " * 6
    scripted.say(text, text)
    body = {"messages": HI, "return_guesses": True}
    guessed_by = scripted.http.post("/v1/chat/completions", json=body).json()["choices"][0]["guessed_by"]
    assert set(guessed_by) == {None, "lookup"}
    page = visit(scripted)
    tokens = send(page, "Hi").locator(".token")
    looks = tokens.evaluate_all("all => all.map(x => [x.className, getComputedStyle(x).backgroundColor])")
    colours = dict(looks)
    assert colours["token by-nobody"] == "rgba(0, 0, 0, 0)" != colours["token by-lookup"]
    shown = Counter(name for name, _ in looks)["token by-lookup"]
    expect(page.locator("#legend li", has_text="Lookup").locator(".count")).to_have_text(str(shown))
    assert shown > len(looks) / 2


def test_pointing_at_a_token_or_walking_to_it_shows_the_likeliest(reciting, serve, visit):
    server = serve(reciting("\nabc", chat_template=tiny.TEMPLATE))
    expected = server.llm.chat(HI, SamplingParams(max_tokens=3, temperature=0, logprobs=5)).logprobs
    page = visit(server, temperature=0, max_tokens=3)
    tokens, tip = send(page, "Hi").locator(".token"), page.get_by_role("tooltip")
    expect(tip).to_be_hidden()
    tokens.nth(2).hover()
    expect(tip.locator(".chosen td").first).to_have_text('"c"')
    shown = [float(text) for text in tip.locator("td:last-child").all_text_contents()]
    assert shown == pytest.approx(list(expected[2].top.values()), abs=0.0051)
    expect(tip.locator(".chosen")).to_contain_text(f"{100 * math.exp(expected[2].logprob):.1f}%")
    tokens.first.focus()
    page.keyboard.press("ArrowRight")
    expect(tip.locator(".chosen td").first).to_have_text('"b"')
    page.keyboard.press("Escape")
    expect(tip).to_be_hidden()


def test_the_comparison_runs_one_seed_with_and_without_guesses(server, visit):
    turn = send(visit(server, temperature=0, max_tokens=40), "Hi", "Compare off and on")
    on, off = turn.locator(".answer").all()
    expect(turn.locator(".verdict")).to_contain_text("The same text, token for token.")
    expect(turn.locator(".time")).to_have_count(2)
    expected = server.llm.chat(HI, SamplingParams(max_tokens=40, temperature=0)).text
    assert on.locator(".text").text_content() == off.locator(".text").text_content() == expected
    assert ["guessed" in side.locator(".figures").text_content() for side in (on, off)] == [True, False]


def test_the_comparison_would_say_if_the_texts_differed(scripted, visit):
    scripted.say("one", "two")
    expect(send(visit(scripted), "Hi", "Compare").locator(".verdict")).to_contain_text("The texts differ.")


def test_html_from_the_model_or_the_user_is_shown_as_text(thinker, visit):
    html = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>&amp; 🦙</b>'
    thinker.say(f"<think>\n{html}\n</think>\n\n{html}")
    page = visit(thinker)
    turn = send(page, html)
    assert [turn.locator(part).text_content() for part in (".question", ".reasoning", ".text")] == [html] * 3
    assert (turn.locator("img, script, b").count(), page.title()) == (0, "forerun")


def test_a_server_with_a_key_asks_for_it_and_keeps_the_message(serve, visit):
    page = visit(serve(api_key="sesame"), max_tokens=2)
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    page.get_by_label("API key").fill("wrong")
    send(page, "Hi")
    expect(page.get_by_role("alert")).to_have_text("The server refused this API key.")
    expect(page.get_by_label("Message")).to_have_value("Hi")
    page.get_by_label("API key").fill("sesame")
    expect(send(page, "Hi").locator(".figures")).to_contain_text("token")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("#model")).to_have_text("tiny")


def test_the_servers_error_is_shown(server, visit):
    page = visit(server)
    send(page, "1" * 2000)
    expect(page.get_by_role("alert")).to_contain_text("1024")
