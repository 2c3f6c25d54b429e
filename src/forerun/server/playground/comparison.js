// The same request with speculation off and on, side by side.

import { Answer } from "./answer.js";
import { bar, element } from "./dom.js";

export class Comparison {
  #verdict = element("div", "verdict");

  constructor(seed) {
    this.on = new Answer(seed);
    this.off = new Answer(seed);
    const column = (title, answer) => element("section", "", element("h3", "", title), answer.view);
    const columns = [column("Speculation on", this.on), column("Speculation off", this.off)];
    this.view = element("div", "comparison", ...columns, this.#verdict);
  }

  end() {
    const { on, off } = this;
    if (!on.finishReason || !off.finishReason) {
      this.#verdict.append(element("p", "", "Stopped before both answers ended."));
      return;
    }
    const same = on.text === off.text && on.ids.join() === off.ids.join();
    const finding = same ? "The same text, token for token." : "The texts differ.";
    const line = element("p", "", element("strong", same ? "same" : "different", finding));
    this.#verdict.append(line);
    if (!on.speed || !off.speed) return;
    line.append(` Speculation ran at ${(on.speed / off.speed).toFixed(2)}× the speed.`);
    for (const [name, { seconds }] of Object.entries({ on, off })) {
      const share = bar(seconds / Math.max(on.seconds, off.seconds));
      const time = element("span", "", `${seconds.toFixed(2)} s`);
      this.#verdict.append(element("div", `time ${name}`, element("span", "", name), share, time));
    }
  }
}
