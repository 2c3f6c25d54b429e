// The list of chats, and the one that is open. A chat is held in memory until it is answered and saved.

import { isAnswering, stop } from "./ask.js";
import { newChat } from "./chat.js";
import { button, byId, element, iconButton, setChildren } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { deleteChat, listChats, loadChat, onChangeElsewhere, saveChat } from "./store.js";
import { keepForTab, keptForTab } from "./tab.js";
import { keepUnfinished, saveUnfinished } from "./unfinished.js";

const held = new Set();
const deleted = new WeakSet();
const events = new EventTarget();
let rows = new Map(); // by id
let queue = Promise.resolve();
export let current = newChat();

// One piece of storage work at a time, so that each sees what the last has left.
function inTurn(failure, work) {
  queue = queue
    .then(work)
    .catch((error) => {
      const cause =
        error?.name === "QuotaExceededError" ? "its storage is full; delete some chats" : error?.message;
      notify("chats", `${failure}: ${cause}.`.replace(/\.\.$/, "."));
    })
    .then(showList);
}

const relist = () => (queue = queue.then(showList));
const heldChat = (id) => [...held].find((chat) => chat.id === id);

function row({ id, title }) {
  const opener = button(title, () => open(id), "quiet");
  opener.title = title;
  const remove = () => confirm(`Delete the chat “${title}”?`) && discard(id);
  return element("li", "", opener, iconButton("bin", `Delete ${title}`, remove));
}

async function showList() {
  const stored = await listChats().catch(() => []); // saving says what is wrong
  const unsaved = [...held].filter((chat) => !stored.some(({ id }) => id === chat.id)).reverse();
  rows = new Map([...unsaved, ...stored].map((chat) => [chat.id, rows.get(chat.id) ?? row(chat)]));
  for (const [id, item] of rows) item.firstChild.ariaCurrent = id === current.id ? "true" : null;
  setChildren(byId("chat-list"), [...rows.values()]);
}

function show(chat, event) {
  current = chat;
  keepForTab("chat", chat.id);
  events.dispatchEvent(new Event(event));
}

function open(id) {
  inTurn("That chat cannot be opened", async () => {
    show(heldChat(id) ?? (await loadChat(id)) ?? newChat(), "open");
  });
}

function discard(id) {
  const chat = heldChat(id);
  if (chat) {
    deleted.add(chat);
    held.delete(chat);
    stop(chat);
  }
  if (id === current.id) show(newChat(), "replace");
  byId("chats").focus();
  inTurn("That chat cannot be deleted", async () => {
    await deleteChat(id);
    held.forEach(save); // there may be room now
  });
}

export function startChat() {
  show(newChat(), "open");
  relist();
}

export function save(chat) {
  if (deleted.has(chat)) return;
  held.add(chat);
  inTurn("This browser cannot save the chat", async () => {
    if (deleted.has(chat)) return;
    const finished = !isAnswering(chat);
    const copied = await saveChat(chat);
    if (copied) notify("copy", "Another tab changed this chat too, so the list now has both versions.");
    if (chat === current) keepForTab("chat", chat.id);
    if (finished && !isAnswering(chat)) held.delete(chat);
    if (![...held].some((other) => !isAnswering(other))) dismiss("chats");
  });
}

// "open" is the user's doing, and "replace" is not.
export const onCurrent = (event, action) => events.addEventListener(event, action);

// Shows the stored form of a chat in place of the current one, unless the user is at work on that.
function reload(id) {
  const before = current;
  inTurn("The chat cannot be opened", async () => {
    const chat = await loadChat(id);
    const editing = document.querySelector(".editor");
    if (current === before && !held.has(before) && !editing) show(chat ?? newChat(), "replace");
  });
}

onChangeElsewhere((id) => (id === current.id ? reload(id) : relist()));
addEventListener("beforeunload", (event) => {
  [...held].filter(isAnswering).forEach(save); // for a tab that closes, if there is time
  if (held.size) event.preventDefault();
});
addEventListener("pagehide", () => keepUnfinished([...held].filter(isAnswering)));
inTurn("The end of an unfinished answer cannot be saved", saveUnfinished);
reload(keptForTab("chat") ?? current.id);
