// Who can guess a token, and how many each has guessed in the latest answer.

import { byId, element } from "./dom.js";

const GUESSERS = new Map([
  [null, { style: "nobody", label: "Nobody", how: "Drawn by the model, in a step of its own" }],
  ["lookup", { style: "lookup", label: "Lookup", how: "Found earlier in the text" }],
  ["suffix", { style: "lookup", label: "Memory", how: "Found in an earlier request" }],
  ["recycle", { style: "recycle", label: "Recycle", how: "Ranked high after this token before" }],
  ["model", { style: "model", label: "Draft model", how: "Written by a smaller model" }],
  ["self", { style: "self", label: "Self", how: "Written by a coarser copy of the model" }],
  ["grammar", { style: "grammar", label: "Grammar", how: "Forced by the grammar" }],
]);

export const guesser = (name) => GUESSERS.get(name) ?? { style: "other", label: name, how: "" };

export function showLegend(counts = new Map()) {
  const rows = [...new Set([...GUESSERS.keys(), ...counts.keys()])].map((name) => {
    const { style, label, how } = guesser(name);
    const count = element("span", "count", counts.size ? String(counts.get(name) ?? 0) : "");
    const row = element("li", "", element("span", `token by-${style}`, label), count);
    row.title = how;
    return row;
  });
  byId("legend").replaceChildren(...rows);
}
