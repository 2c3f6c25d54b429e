"""What a user does on the playground."""

from playwright.sync_api import expect

ALPHABET = "abcdefghijklmnopqrstuvwxyz"
LAN = "lan.test"  # the browser finds the test's own server under this name, which is no secure context


def message(page):
    return page.get_by_label("Message", exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def begin(page, text, name="Send"):
    message(page).fill(text)
    button(page, name).click()
    expect(message(page)).to_have_value("")


def ended(page):
    """The last turn, once it has been answered."""
    expect(button(page, "Send")).to_be_enabled()
    return page.locator("article").last


def send(page, text, name="Send"):
    begin(page, text, name)
    return ended(page)


def under_way(visit, scripted, steps):
    """A page whose answer has got as far as "a"."""
    scripted.say(ALPHABET, "second", "third")
    page = visit(scripted)
    page.get_by_label("Speculation").uncheck()
    begin(page, "Hi")
    expect(page.locator(".waiting")).to_contain_text("Waiting for the first token")
    steps.release()
    expect(page.locator(".content")).to_have_text("a")
    return page


def copied(page, within, name):
    """What that button puts on the clipboard, as pasting gives it."""
    button(within, name).click()
    message(page).fill("")
    page.keyboard.press("ControlOrMeta+V")
    expect(message(page)).not_to_have_value("")
    return message(page).input_value()


def posts(page, route="chat/completions"):
    """A list that gains each body that the page sends there."""
    bodies = []
    page.on("request", lambda x: x.url.endswith(route) and bodies.append(x.post_data_json))
    return bodies


def texts(body):
    return [x["content"] for x in body["messages"]]


def saved(page):
    """Waits until the page would let itself be closed without a warning."""
    page.wait_for_function("() => dispatchEvent(new Event('beforeunload', {cancelable: true}))", polling=50)
