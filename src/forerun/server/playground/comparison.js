// The same request with speculation on and off, side by side.

import { finalSpeed } from "./answer.js";
import { AnswerView } from "./answer_view.js";
import { progressOf } from "./ask.js";
import { bar, counted, element } from "./dom.js";

const COLD = "Both started cold: from this message alone, with nothing cached or remembered.";
const DISTURBED =
  " That is more than the saved steps explain, so something else was using the machine. Try again.";
const NOISE = 1.05;

// From the first token, as the clock. A step ends with a token that was not guessed, or with the answer.
const steps = ({ tokens }) =>
  tokens.filter(({ by }, i) => i > 0 && (by === null || i === tokens.length - 1)).length;

function verdict(on, off) {
  const ids = ({ tokens }) => tokens.map(({ id }) => id).join();
  const same = on.content === off.content && ids(on) === ids(off);
  const finding = element(
    "strong",
    same ? "same" : "different",
    same ? "The same text, token for token." : "The texts differ.",
  );
  if (!finalSpeed(on) || !finalSpeed(off)) return [element("p", "", finding)];
  const longest = Math.max(on.timings.predicted_ms, off.timings.predicted_ms);
  const times = Object.entries({ on, off }).map(([name, answer]) => {
    const { timings } = answer;
    const seconds = element("span", "", `${(timings.predicted_ms / 1000).toFixed(2)} s`);
    const label = element("span", "", `${name}: ${counted(steps(answer), "step")}`);
    return element("div", `time ${name}`, label, bar(timings.predicted_ms / longest), seconds);
  });
  const ratio = ` Speculation ran at ${(finalSpeed(on) / finalSpeed(off)).toFixed(2)}× the speed.`;
  // A step with guesses is never cheaper than one without.
  const disturbed = finalSpeed(on) / finalSpeed(off) > (NOISE * steps(off)) / steps(on);
  return [element("p", "", finding, ratio, disturbed && DISTURBED), ...times, element("p", "hint", COLD)];
}

export class Comparison {
  #turn;
  #off;
  #verdict = element("div", "verdict");

  constructor(turn) {
    this.#turn = turn;
    this.on = new AnswerView(turn.answer);
    this.#off = new AnswerView(turn.plain);
    const column = (title, answer) => element("section", "", element("h3", "", title), answer.view);
    const columns = [column("Speculation on", this.on), column("Speculation off", this.#off)];
    this.view = element("div", "comparison", ...columns, this.#verdict);
  }

  update() {
    const { answer, plain } = this.#turn;
    const timed = Boolean(progressOf(plain));
    this.on.update(timed);
    this.#off.update(timed);
    if (answer.timings && plain.timings && !this.#verdict.firstChild)
      this.#verdict.append(...verdict(answer, plain));
  }
}
