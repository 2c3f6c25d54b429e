// The open chat on the page, and the figures of its latest answer.

import { pathTo } from "./chat.js";
import { addToDraft } from "./composer.js";
import { byId, element, setChildren } from "./dom.js";
import { showLegend } from "./legend.js";
import { TurnView } from "./turn_view.js";

const CUT = "The model no longer reads the messages above this line.";

const keepEdit = ({ unsent }) => unsent && addToDraft(unsent);

export class Thread {
  #actions;
  #views = new Map(); // by turn, in their order
  #cut = element("p", "cut", CUT);
  #frame = null;

  constructor(actions) {
    this.#actions = actions;
    addEventListener("pagehide", () => this.#views.forEach(keepEdit));
  }

  viewOf(turn) {
    return this.#views.get(turn);
  }

  // With `anew`, even the turns that are shown already are drawn again.
  show(chat, anew = false) {
    const [path, before] = [pathTo(chat, chat.last), this.#views];
    const viewFor = (turn) => (!anew && before.get(turn)) || new TurnView(chat, turn, this.#actions);
    this.#views = new Map(path.map((turn) => [turn, viewFor(turn)]));
    for (const [turn, view] of before) if (view !== this.viewOf(turn)) keepEdit(view);
    const parts = [...this.#views.values()].map(({ view }) => view);
    if (path.at(-1)?.skipped) parts.splice(path.at(-1).skipped, 0, this.#cut);
    setChildren(byId("thread"), parts);
    for (const view of this.#views.values()) {
      view.update();
      view.updateControls();
    }
    this.#showFigures();
  }

  // Draws what the last turn has gained, once a frame at most.
  update() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#last?.update();
      this.#showFigures();
    });
  }

  get #last() {
    return [...this.#views.values()].at(-1);
  }

  #showFigures() {
    byId("speed").textContent = this.#last?.answerView.speed?.toFixed(1) ?? "–";
    showLegend(this.#last?.answerView.counts ?? []);
  }
}
