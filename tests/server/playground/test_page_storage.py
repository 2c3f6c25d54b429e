"""Chats and settings in the browser's storage."""

import json
import random
from pathlib import Path

from playwright.sync_api import expect
from server.playground.page import begin, button, message, saved, send, under_way

FIXTURE = json.loads((Path(__file__).parent / "fixtures/storage-v1.json").read_text(encoding="utf-8"))
# Puts these records in the database, and gives all that it then holds.
RECORDS = """(records) => new Promise((resolve) => {
  const opening = indexedDB.open("forerun", 1);
  opening.onupgradeneeded = () =>
    opening.result.createObjectStore("chats", { keyPath: "id" }).createIndex("listing", ["updated", "title"]);
  opening.onsuccess = () => {
    const transaction = opening.result.transaction("chats", "readwrite");
    records.forEach((record) => transaction.objectStore("chats").put(record));
    const all = transaction.objectStore("chats").getAll();
    transaction.oncomplete = () => resolve(all.result);
    opening.result.close();
  };
})"""
SETTINGS = "text => localStorage.setItem('forerun.settings', text)"


def titles(page):
    return page.locator("#chat-list .quiet")


def shown(page):
    return page.locator(".question, .content")


def test_chats_settings_and_the_draft_survive_a_reload_and_a_chat_can_be_deleted(scripted, visit):
    scripted.say("one", "*two*")
    page = visit(scripted, temperature=0.3, system_prompt="Be brief.", API_key="sesame")
    page.get_by_label("Speculation").uncheck()
    send(page, "First")
    button(page, "New chat").click()
    send(page, "Second")
    message(page).fill("A draft")
    saved(page)
    page.reload()
    expect(shown(page)).to_have_text(["Second", "two"])
    expect(titles(page)).to_have_text(["Second", "First"])
    for label, value in {"Temperature": "0.3", "System prompt": "Be brief.", "API key": "sesame"}.items():
        expect(page.get_by_label(label)).to_have_value(value)
    expect(page.get_by_label("Speculation")).not_to_be_checked()
    expect(message(page)).to_have_value("A draft")
    button(page, "First").click()
    expect(shown(page)).to_have_text(["First", "one"])
    button(page, "Delete First").click()
    expect(titles(page)).to_have_text(["Second"])
    expect(shown(page)).to_have_count(0)
    assert [chat["title"] for chat in page.evaluate(RECORDS, [])] == ["Second"]


def test_a_reload_keeps_as_much_of_an_answer_as_was_written(scripted, steps, visit):
    page = under_way(visit, scripted, steps)
    while not page.evaluate(RECORDS, []):  # the save that began the turn
        page.wait_for_timeout(50)
    page.evaluate("() => { IDBObjectStore.prototype.put = () => {}; }")  # no later one ends in time
    page.reload()
    expect(shown(page)).to_have_text(["Hi", "a"])
    expect(page.locator(".ending")).to_contain_text("Unfinished")
    assert page.evaluate(RECORDS, [])[0]["turns"][0]["answer"]["content"] == "a"


def test_what_version_1_stored_still_opens(server, visit):
    page = visit(server)
    page.evaluate(RECORDS, FIXTURE["chats"])
    page.evaluate(SETTINGS, json.dumps(FIXTURE["settings"]))
    page.reload()
    expect(page.get_by_label("Seed")).to_have_value("7")
    titles(page).click()
    expect(shown(page)).to_have_text(["What is this?", "A dot", "Again", "ok", "ok"])
    expect(page.locator(".content strong")).to_have_text("dot")
    expect(page.locator(".reasoning").first).to_have_text("Hm")
    expect(page.locator(".question img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".verdict")).to_contain_text("The same text")
    button(page, "Earlier version").click()
    expect(page.get_by_role("alert")).to_contain_text("Failed: The server does not answer.")


def test_what_cannot_be_read_is_named_and_left_as_it_is(server, visit):
    page, (chat,) = visit(server), FIXTURE["chats"]
    odd = [chat | {"id": "a", "title": "Newer", "version": 2}, chat | {"id": "b", "title": "Torn", "last": 9}]
    page.evaluate(RECORDS, odd)
    page.evaluate(SETTINGS, "{not json")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("The saved settings cannot be read")
    button(page, "Dismiss").click()
    for title, cause in (("Newer", "a newer forerun wrote it"), ("Torn", "it is damaged")):
        button(page, title).click()
        expect(page.get_by_role("alert")).to_have_text(f"That chat cannot be opened: {cause}.")
    page.evaluate(SETTINGS, newer := '{"version": 2}')
    page.get_by_label("Max tokens").fill("1")
    send(page, "Hi")
    saved(page)
    assert [x for x in page.evaluate(RECORDS, []) if x["title"] != "Hi"] == odd
    assert page.evaluate("localStorage.getItem('forerun.settings')") == newer
    page.evaluate("new Promise((resolve) => { indexedDB.open('forerun', 2).onsuccess = resolve; })")
    expect(send(page, "More").locator(".figures")).to_contain_text("1 token")
    expect(page.locator(".notice").last).to_contain_text("a newer forerun has taken over its storage")


def test_two_tabs_follow_each_other_and_neither_overwrites_the_other(scripted, steps, visit):
    scripted.say("1", "2", "2")
    first = visit(scripted)
    second = visit(scripted, seed=3)
    expect(first.get_by_label("Seed")).to_have_value("3")
    begin(first, "Both")
    titles(second).click()
    expect(second.locator(".ending")).to_contain_text("another tab is still writing it")
    begin(second, "Second's")
    steps.release(1000)
    for page in (first, second):
        expect(button(page, "Send")).to_be_enabled()
        saved(page)
        expect(titles(page)).to_have_text(["Both", "Both"])
    stored = [
        [(x["question"], x["answer"]["ending"]) for x in y["turns"]] for y in first.evaluate(RECORDS, [])
    ]
    assert sorted(stored, key=len) == [[("Both", "stop")], [("Both", None), ("Second's", "stop")]]


def test_a_full_storage_is_reported_and_the_chat_stays_on_the_page(server, visit, context):
    page = context.new_page()
    context.new_cdp_session(page).send(
        "Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 20_000}
    )
    page, question = visit(server), random.Random(0).randbytes(40_000).hex(" ", 4)
    send(page, question)
    expect(page.locator(".notice")).to_contain_text("cannot save the chat: its storage is full")
    button(page, "New chat").click()
    titles(page).click()
    assert page.locator(".question").text_content() == question


def test_a_browser_that_forbids_storage_can_still_chat(scripted, visit, context):
    context.add_init_script(
        """for (const name of ["localStorage", "sessionStorage", "indexedDB"])
          Object.defineProperty(window, name, { get() { throw new DOMException("denied"); } })"""
    )
    scripted.say("one")
    page = visit(scripted, seed=1)
    expect(send(page, "Hi").locator(".content")).to_have_text("one")
    expect(page.locator(".notice")).to_contain_text(["cannot save the settings", "cannot save the chat"])
