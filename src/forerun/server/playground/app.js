// Ties the parts together: what the user does, the chats, the server and the page.

import { anyAnswering, anyComparing, ask, isAnswering, stop } from "./ask.js";
import { showVersion } from "./chat.js";
import { focusMessage, onSend, showBusy } from "./composer.js";
import { byId } from "./dom.js";
import { download } from "./download.js";
import { current, onCurrent, save, startChat } from "./library.js";
import { chosenModel, refreshModels } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { uncover } from "./panels.js";
import { setFollowing } from "./scrolling.js";
import { onSetting, setting, settingsAreValid } from "./settings.js";
import { Thread } from "./thread.js";

const TICK = 1000; // milliseconds between two readings of a waiting answer's clock
const SAVE_EVERY = 15_000; // milliseconds, while an answer grows

const thread = new Thread({
  startChat,
  again(turn, changes = {}) {
    return begin({ ...turn, compare: Boolean(turn.plain), ...changes });
  },
  showVersion(turn) {
    showVersion(current, turn);
    save(current);
    show();
    thread.viewOf(turn).focusVersions();
  },
});

function show(anew = false) {
  thread.show(current, anew);
  showBusy(isAnswering(current), anyAnswering());
  byId("download").disabled = !current.turns.length;
}

async function answer(chat, wish) {
  const timers = [setInterval(() => thread.update(), TICK)];
  if (!wish.compare) timers.push(setInterval(() => save(chat), SAVE_EVERY)); // it would slow one side
  const ended = ask(chat, chosenModel(), wish, () => thread.update());
  save(chat);
  show();
  setFollowing(true);
  focusMessage();
  const turn = await ended;
  timers.forEach(clearInterval);
  save(chat);
  show();
  if (!turn.answer.error) refreshModels(); // it may have loaded one, and pushed another out
}

// Says whether the turn has begun. If not, the page says why.
function begin(wish) {
  dismiss("busy");
  // A comparison has the server to itself, or one of its sides would be slowed.
  if (isAnswering(current) || anyComparing() || (wish.compare && anyAnswering())) {
    notify("busy", "An answer is still being written. Stop it, or wait for its end.");
    return false;
  }
  if (!chosenModel()) refreshModels();
  if (!chosenModel() || !settingsAreValid()) return false;
  answer(current, wish);
  return true;
}

function showColours() {
  document.body.classList.toggle("colourless", !setting("colours"));
}

onSend((wish) =>
  begin({ ...wish, parent: current.last, skipped: current.turns[current.last]?.skipped ?? 0 }),
);
byId("stop").addEventListener("click", () => stop(current));
byId("download").addEventListener("click", () => download(current));
byId("new-chat").addEventListener("click", startChat);
onCurrent("replace", () => show());
onCurrent("open", () => {
  uncover();
  show();
  setFollowing(true);
  focusMessage();
});
onSetting("colours", showColours);
onSetting("markdown", () => show(true));
onSetting("key", () => show()); // Markdown needs it too

// By the second click of a double click, another button may have taken the first one's place.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".versions")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  true,
);

showColours();
show();
