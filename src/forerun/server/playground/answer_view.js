// One answer on the page: its reasoning, its text, what it waits for, and its figures.

import { finalSpeed } from "./answer.js";
import { progressOf } from "./ask.js";
import { counted, element } from "./dom.js";
import { shortName } from "./models.js";
import { Prose } from "./prose.js";

const PATIENCE = 3; // seconds without a token, after which the page says that it waits

const secondsSince = (time) => Math.floor((performance.now() - time) / 1000);

function waiting(answer, { asked, heard, loading }) {
  if (!asked) return "Waits for its turn";
  if (heard) return secondsSince(heard) < PATIENCE ? "" : `Waiting for the server… ${secondsSince(heard)} s`;
  const clock = secondsSince(asked) < PATIENCE ? "" : ` ${secondsSince(asked)} s`;
  return `${loading ? `Loading ${answer.model}` : "Waiting for the first token"}…${clock}`;
}

export class AnswerView {
  counts = new Map(); // of tokens, by who guessed them
  #answer;
  #counted = 0;
  #reasoning;
  #content;
  #summary = element("summary");
  #fold;
  #wasReasoning = false;
  #waiting = element("p", "waiting");
  #figures = element("p", "figures");

  constructor(answer) {
    this.#answer = answer;
    this.#reasoning = new Prose(answer, "reasoning");
    this.#content = new Prose(answer, "content");
    this.#fold = element("details", "", this.#summary, this.#reasoning.view);
    this.view = element("div", "answer", this.#fold, this.#content.view, this.#waiting, this.#figures);
  }

  get speed() {
    const [answer, progress] = [this.#answer, progressOf(this.#answer)];
    const seconds = (progress?.heard - progress?.first) / 1000;
    return (
      finalSpeed(answer) ??
      (seconds && answer.tokens.length > 1 ? (answer.tokens.length - 1) / seconds : null)
    );
  }

  // While it is `timed`, the server is spared the Markdown.
  update(timed = false) {
    const [answer, progress] = [this.#answer, progressOf(this.#answer)];
    for (const { by } of answer.tokens.slice(this.#counted))
      this.counts.set(by, (this.counts.get(by) ?? 0) + 1);
    this.#counted = answer.tokens.length;
    const reasoning = Boolean(progress && answer.reasoning && !answer.content);
    if (reasoning !== this.#wasReasoning) this.#fold.open = this.#wasReasoning = reasoning;
    this.#fold.hidden = !answer.reasoning;
    this.#summary.textContent = reasoning ? "Reasoning…" : "Reasoning";
    const pace = (growing) => (timed ? "never" : growing ? "growing" : "ended");
    this.#reasoning.update(pace(reasoning));
    this.#content.update(pace(progress));
    this.#waiting.textContent = progress ? waiting(answer, progress) : "";
    this.#showFigures();
    this.view.ariaBusy = progress ? "true" : null;
  }

  #showFigures() {
    const { tokens, timings, model, seed } = this.#answer;
    const guessed = tokens.length - (this.counts.get(null) ?? 0);
    const figures = [
      counted(tokens.length, "token"),
      guessed && `${Math.round((100 * guessed) / tokens.length)}% guessed`,
      this.speed && `${this.speed.toFixed(1)} tokens/s`,
      timings && `first after ${(timings.prompt_ms / 1000).toFixed(2)} s`,
      `seed ${seed}`,
      shortName(model),
    ];
    this.#figures.replaceChildren(...figures.filter(Boolean).map((figure) => element("span", "", figure)));
    this.#figures.hidden = !tokens.length;
  }
}
