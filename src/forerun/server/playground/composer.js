// The message field and its buttons. Only sending ever empties it, and each button keeps its own place.

import { byId, onEnter } from "./dom.js";
import { chosenModel, refreshModels } from "./models.js";
import { attached, clearAttached, modelSees } from "./pictures.js";
import { keepForTab, keptForTab } from "./tab.js";

const message = byId("message");

function write(text) {
  message.value = text;
  keepForTab("draft", text);
}

export const addToDraft = (text) => write([message.value, text].filter(Boolean).join("\n"));

// A keyboard that came up unasked would cover half of a phone.
export function focusMessage() {
  if (!matchMedia("(pointer: coarse)").matches) message.focus();
}

// `busy` if this chat is being answered. Any answer at all would slow a comparison.
export function showBusy(busy, anyBusy) {
  if (!busy && document.activeElement === byId("stop")) focusMessage();
  byId("send").disabled = busy;
  byId("compare").disabled = anyBusy;
  byId("stop").disabled = !busy;
}

// `send` takes {question, pictures, compare}, and says whether it has taken them.
export function onSend(send) {
  byId("composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (!chosenModel()) await refreshModels();
    if (!chosenModel()) return;
    const [question, pictures] = [message.value, attached()];
    if (pictures.length ? !modelSees() : !question.trim()) return focusMessage();
    if (!send({ question, pictures, compare: event.submitter === byId("compare") })) return;
    write("");
    clearAttached();
    focusMessage();
  });
}

onEnter(message, () => byId("send").click());
message.addEventListener("input", () => keepForTab("draft", message.value));
byId("examples").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  addToDraft(target.textContent);
  focusMessage();
});
message.value ||= keptForTab("draft") ?? "";
