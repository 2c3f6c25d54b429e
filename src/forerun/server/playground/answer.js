// One answer, drawn as its chunks arrive.

import { element } from "./dom.js";
import { guesser } from "./legend.js";
import { explain } from "./tip.js";

export class Answer {
  text = "";
  ids = [];
  counts = new Map(); // of tokens, by who guessed them
  finishReason = null;
  timings = null;
  #unshown = []; // tokens that have no text yet
  #first = null;
  #last = null;
  #reasoning = element("div", "reasoning");
  #body = element("div", "text");
  #footer = element("p", "figures");
  view = element("div", "answer", this.#reasoning, this.#body, this.#footer);

  constructor(seed) {
    this.seed = seed;
    this.view.setAttribute("aria-busy", "true");
  }

  get speed() {
    if (this.ids.length < 2 || !this.seconds) return null;
    return (this.ids.length - 1) / this.seconds;
  }

  // From the first token to the last, by the server's clock once it has told.
  get seconds() {
    return (this.timings?.predicted_ms ?? this.#last - this.#first) / 1000;
  }

  add(chunk) {
    this.timings = chunk.timings ?? this.timings;
    const choice = chunk.choices?.[0];
    if (!choice) return;
    this.finishReason = choice.finish_reason ?? this.finishReason;
    (choice.token_ids ?? []).forEach((id, i) => {
      const by = choice.guessed_by?.[i] ?? null;
      this.ids.push(id);
      this.counts.set(by, (this.counts.get(by) ?? 0) + 1);
      this.#unshown.push({ by, scores: choice.logprobs?.content?.[i] });
      this.#last = performance.now();
      this.#first ??= this.#last;
    });
    const { content, reasoning_content: reasoning } = choice.delta ?? {};
    this.text += content ?? "";
    if (reasoning) this.#draw(this.#reasoning, reasoning);
    if (content) this.#draw(this.#body, content);
    if (content || reasoning) this.#unshown = [];
  }

  end() {
    const count = this.ids.length;
    const guessed = count - (this.counts.get(null) ?? 0);
    const figures = [
      `${count} ${count === 1 ? "token" : "tokens"}`,
      guessed && `${guessed} guessed (${Math.round((100 * guessed) / count)}%)`,
      this.speed && `${this.speed.toFixed(1)} tokens/s`,
      this.timings && `first after ${(this.timings.prompt_ms / 1000).toFixed(2)} s`,
      this.timings?.cache_n && `${this.timings.cache_n} from the cache`,
      `seed ${this.seed}`,
      this.finishReason === "length" && "cut at the limit",
      !this.finishReason && "stopped",
    ];
    this.#footer.replaceChildren(...figures.filter(Boolean).map((figure) => element("span", "", figure)));
    this.view.removeAttribute("aria-busy");
  }

  #draw(parent, text) {
    const span = element("span", `token by-${guesser(this.#unshown.at(-1)?.by ?? null).style}`, text);
    span.tabIndex = this.view.querySelector(".token") ? -1 : 0;
    if (this.#unshown.length) explain(span, this.#unshown);
    parent.append(span);
  }
}
