// Who can guess a token, in plain words, and how many each has guessed in the latest answer.

import { byId, element } from "./dom.js";

const HEAD = { style: "self", label: "Drafting head", how: "A few extra layers of the model guessed it." };
const GUESSERS = new Map([
  [null, { style: "nobody", label: "Not guessed", how: "The model took a whole step to write it." }],
  [
    "lookup",
    { style: "lookup", label: "Seen in this chat", how: "The same words came earlier in this chat." },
  ],
  [
    "suffix",
    {
      style: "suffix",
      label: "Seen in an earlier request",
      how: "The server has met the same words before.",
    },
  ],
  [
    "recycle",
    {
      style: "recycle",
      label: "A usual next word",
      how: "The model ranked it high after the same word before.",
    },
  ],
  ["model", { style: "model", label: "A smaller model", how: "A small, fast model guessed it." }],
  ["self", { style: "self", label: "A rougher copy", how: "A smaller copy of the same model guessed it." }],
  [
    "window",
    { style: "self", label: "A quick look", how: "The model guessed it from the end of the text alone." },
  ],
  ["grammar", { style: "grammar", label: "The format", how: "The required format left no other choice." }],
  ...["mtp", "eagle", "dflash", "dspark", "assistant"].map((name) => [name, HEAD]),
]);

// A second draft model is "model 2".
export const guesser = (name) =>
  GUESSERS.get(name?.replace(/ \d+$/, "") ?? null) ?? {
    style: "other",
    label: name,
    how: "A custom drafter guessed it.",
  };

export function showLegend(counts) {
  const rows = [...counts]
    .sort(([, a], [, b]) => b - a)
    .map(([name, count]) => {
      const { style, label, how } = guesser(name);
      const row = element(
        "li",
        "",
        element("span", `token by-${style}`, label),
        element("span", "count", String(count)),
      );
      row.title = how;
      return row;
    });
  byId("legend").replaceChildren(...rows);
}
