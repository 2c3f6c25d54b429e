"""Chatting: sending, stopping, trying again, failing, and the choice of model."""

import base64
import io
import os
import re
import shutil

import encoders
import pytest
from playwright.sync_api import expect
from server.playground.page import ALPHABET, begin, button, ended, message, posts, send, texts, under_way
from server.rig import HERMES, wait_for
from vision import drawn, seeing_folder

from forerun import LLM, SamplingParams

PHONE = {"viewport": {"width": 390, "height": 664}, "is_mobile": True, "has_touch": True}
HAND_OVER = """(field, [kind, data, type]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (x) => x.charCodeAt())], "given", { type }));
  const init = { clipboardData: files, dataTransfer: files, bubbles: true, cancelable: true };
  field.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, init) : new DragEvent(kind, init));
}"""


def test_a_chat_shows_the_librarys_text_and_keeps_its_history(server, visit):
    page = visit(server, seed=5, temperature=0.9, max_tokens=12, system_prompt="Be brief.")
    page.get_by_label("Render Markdown").uncheck()
    messages = [{"role": "system", "content": "Be brief."}]
    for question in ("Hi", "More"):
        messages.append({"role": "user", "content": question})
        expected = server.llm.chat(messages, SamplingParams(max_tokens=12, temperature=0.9, seed=5)).text
        assert send(page, question).locator(".content").text_content() == expected
        messages.append({"role": "assistant", "content": expected})
    expect(page.locator(".figures").last).to_contain_text("seed 5")
    expect(page.locator(".ending").last).to_have_text("Cut at 12 tokens. A larger Max tokens allows more.")


def test_a_stopped_answer_can_be_retried_or_its_question_edited_and_each_version_stays(
    scripted, steps, visit
):
    page = under_way(visit, scripted, steps)
    steps.release()
    expect(page.locator(".content")).to_have_text("ab")
    expect(page.locator("#speed")).to_have_text(re.compile(r"^\d+\.\d$"))
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_have_text("You stopped this answer.")
    wait_for(lambda: not scripted.workload.load)
    steps.release(1000)
    asked = posts(page)
    button(page, "Retry").click()
    expect(ended(page).locator(".content")).to_have_text("second")
    button(page, "Edit the question").click()
    page.get_by_label("Your question").fill("Hello")
    page.keyboard.press("Enter")
    expect(ended(page).locator(".content")).to_have_text("third")
    assert list(map(texts, asked)) == [["Hi"], ["Hello"]]
    button(page, "Earlier version").dblclick()
    expect(page.locator(".question, .content, .versions")).to_have_text(["Hi", "ab", "1 of 3"])


def test_no_click_loses_text_or_does_the_opposite(scripted, steps, visit):
    scripted.say(ALPHABET, ALPHABET)
    page = visit(scripted)
    page.get_by_label("Speculation").uncheck()
    asked = posts(page)
    message(page).fill("Mine.")
    button(page, "Why is the sky blue?").dblclick()
    expect(message(page)).to_have_value("Mine.\nWhy is the sky blue?")
    button(page, "Send").dblclick()
    steps.release()
    expect(page.locator(".content")).to_have_text("a")

    message(page).fill("A draft")
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    steps.release()
    page.locator("#chat-list .quiet").click()
    expect(page.locator(".content")).to_have_text("ab")

    button(page, "Stop").dblclick()
    expect(page.locator(".ending")).to_have_text("You stopped this answer.")
    expect(message(page)).to_have_value("A draft")
    assert len(asked) == 1

    button(page, "Edit the question").click()
    page.get_by_label("Your question").fill("An edit")
    button(page, "New chat").click()
    expect(message(page)).to_have_value("A draft\nAn edit")
    page.locator("#chat-list .quiet").click()
    button(page, "Edit the question").click()
    page.get_by_label("Your question").fill("Another")
    page.reload()
    expect(message(page)).to_have_value("A draft\nAn edit\nAnother")


def test_a_paused_server_is_waited_for_and_a_lost_one_is_a_failure(scripted, steps, visit):
    page = under_way(visit, scripted, steps)
    expect(page.locator(".waiting")).to_have_text(re.compile(r"Waiting for the server… \d+ s"))
    for connection in list(scripted.uvicorn.server_state.connections):
        connection.loop.call_soon_threadsafe(connection.transport.abort)
    turn = ended(page)
    expect(turn.get_by_role("alert")).to_contain_text("Failed: The connection to the server broke")
    expect(turn.locator(".content")).to_have_text("a")
    expect(button(turn, "Retry")).to_be_enabled()


def test_a_full_context_is_named_and_the_chat_can_go_on(serve, tiny_folder, visit):
    server = serve(LLM(tiny_folder, threads=1, context=128, chat_template=HERMES))
    server.say("one", "2" * 200, "three", "four")
    page = visit(server)
    asked = posts(page)
    too_long = send(page, "1" * 200)
    expect(too_long.get_by_role("alert")).to_contain_text(re.compile(r"This message has 2\d\d .* read 128 "))
    expect(button(too_long, "Go on without the oldest messages")).to_have_count(0)
    expect(send(page, "First").locator(".content")).to_have_text("one")
    cut = send(page, "Second").get_by_role("alert")
    expect(cut).to_contain_text("The context is full. The answer was cut at 128 tokens")
    refused = send(page, "Third " * 8)
    expect(refused.get_by_role("alert")).to_contain_text("The context is full. This chat has")
    button(refused, "Go on without the oldest messages").click()
    expect(ended(page).locator(".content")).to_have_text("three")
    expect(send(page, "Fourth").locator(".content")).to_have_text("four")
    assert texts(asked[-1]) == ["Third " * 8, "three", "Fourth"]
    expect(page.locator(".cut + article .question")).to_have_text("Third " * 8)
    expect(page.locator("article")).to_have_count(5)


@pytest.mark.parametrize("device", [PHONE])
def test_on_a_phone_errors_are_in_view_enter_starts_a_line_and_there_is_room(serve, visit):
    server = serve(api_key="sesame")
    server.say("- a\n" * 40)
    page, alert = visit(server), "[role=alert]"
    expect(page.locator(alert)).to_have_text("This server needs an API key.")
    for key in ("wrong", "sesame"):
        button(page, "Enter the key").tap()
        page.keyboard.press("ControlOrMeta+A")
        page.keyboard.type(key)
        button(page, "Settings").tap()
        if key == "wrong":
            message(page).press_sequentially("a\nb")
            button(page, "Send").tap()
            expect(page.locator(alert)).to_have_text("The server refused this API key.")
            expect(page.locator(alert)).to_be_in_viewport(ratio=1)
            expect(message(page)).to_have_value("a\nb")
    button(page, "Send").tap()
    expect(page.locator(".content li")).to_have_count(40)
    expect(page.locator(alert)).to_have_count(0)
    expect(button(page, "Retry")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.set_viewport_size({"width": 750, "height": 340})
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    assert page.locator("#scroller").bounding_box()["height"] > 230


def test_enter_sends_unless_it_comes_with_shift_or_ends_a_composition(server, visit, context):
    page = visit(server, max_tokens=1)
    asked = posts(page)
    message(page).press("Shift+Enter")
    keyboard = context.new_cdp_session(page)
    keyboard.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    keyboard.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    keyboard.send("Input.insertText", {"text": "日本"})
    page.keyboard.press("Enter")
    expect(page.locator(".ending")).to_be_visible()
    assert list(map(texts, asked)) == [["\n日本"]]
    expect(message(page)).to_be_focused()


def test_a_model_is_chosen_among_those_that_chat_and_its_loading_or_its_damage_shows(
    serve_many, tiny_folder, kin_folder, tmp_path, visit
):
    encoders.write("bert", tmp_path)
    kin = {"source": kin_folder, "sampling": {"max_tokens": 2}}
    damaged = shutil.copytree(tiny_folder, tmp_path / "damaged")
    os.truncate(damaged / "model.safetensors", 20_000)
    server = serve_many({"damaged": damaged, "encoder": tmp_path, "first": tiny_folder, "org/kin": kin})
    page, held = visit(server, temperature=0), []
    menu = page.get_by_label("Model", exact=True)
    expect(menu.locator("option")).to_have_text(["first", "kin", "damaged"])
    menu.select_option("org/kin")
    page.route("**/completions", lambda route: held.append(route), times=1)
    begin(page, "Hi")
    while not held:
        page.wait_for_timeout(20)
    expect(page.locator(".waiting")).to_contain_text("Loading org/kin…")
    held.pop().continue_()
    expect(ended(page).locator(".figures")).to_contain_text("kin")
    expect(page.locator(".ending")).to_contain_text("Cut at 2 tokens")  # and not by the context
    assert [x.entry.name for x in server.host.loaded()] == ["org/kin"]
    expect(menu.locator("[label=Loaded]")).to_have_text("kin")
    menu.select_option("damaged")
    expect(send(page, "Hi").get_by_role("alert")).to_contain_text("model.safetensors is truncated")
    page.goto(f"{server.url}/?model=first")
    expect(menu).to_have_value("first")


def test_pictures_come_by_button_paste_and_drop_but_only_for_a_model_that_sees(
    serve_many, tiny_folder, tmp_path, visit
):
    def hand_over(kind, data, media="image/png"):
        message(page).evaluate(HAND_OVER, [kind, base64.b64encode(data).decode(), media])

    files = []
    for seed in range(4):
        drawn(seed).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    server = serve_many({"blind": tiny_folder, "seeing": seeing_folder(tmp_path)})
    page = visit(server, max_tokens=2)
    menu, tray, asked = page.get_by_label("Model", exact=True), page.locator("#attached img"), posts(page)
    expect(menu).to_have_value("blind")
    hand_over("paste", files[0])
    expect(page.get_by_role("alert")).to_contain_text("blind cannot see pictures")
    expect(button(page, "Add a picture")).to_be_hidden()

    menu.select_option("seeing")
    hand_over("drop", b"%PDF", "application/pdf")
    expect(page.get_by_role("alert")).to_contain_text("is not a PNG")
    hand_over("drop", files[0][:20])
    expect(page.get_by_role("alert")).to_contain_text("cannot be read")
    with page.expect_file_chooser() as chooser:
        button(page, "Add a picture").click()
    chooser.value.set_files({"name": "first.png", "mimeType": "image/png", "buffer": files[0]})
    for count, kind in enumerate(("paste", "drop", "drop"), 1):
        expect(tray).to_have_count(count)
        hand_over(kind, files[count])
    expect(tray).to_have_count(4)
    button(page, "Remove given").last.click()
    turn = send(page, "So?")
    expect(turn.locator(".figures")).to_contain_text("token")
    expect(turn.locator(".question img")).to_have_count(3)
    *pictures, text = texts(asked[0])[0]
    assert [base64.b64decode(x["image_url"]["url"].partition(",")[2]) for x in pictures] == files[:3]
    assert (text["text"], tray.count()) == ("So?", 0)
