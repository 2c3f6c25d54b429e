// Who guessed a token and what else was likely, shown under the pointer or the keyboard's focus.

import { bar, byId, element } from "./dom.js";
import { guesser } from "./legend.js";
import { setting } from "./settings.js";

const MARGIN = 8;
const BLANKS = { " ": "␣", "\n": "↵", "\r": "␍", "\t": "⇥" };
const tokensOf = new WeakMap(); // a span has several if they share a character
const tip = byId("tip");
let owner = null;

export const explain = (span, tokens) => tokensOf.set(span, tokens);

const visible = (text) => text.replace(/[ \n\r\t]/g, (blank) => BLANKS[blank]);
const percent = (chance) => (chance < 0.001 ? "<0.1%" : `${(100 * chance).toFixed(1)}%`);

function table({ by, chosen, top }) {
  const { style, label, how } = guesser(by);
  const name = element("span", `token by-${style}`, label);
  const caption = element(
    "caption",
    "",
    element("strong", "", by && "Guessed right: ", name),
    element("p", "", how),
  );
  const heads = [
    element("th", "", "Choices here"),
    element("th", "", "Chance"),
    element("th", "", "Log-probability"),
  ];
  heads[1].colSpan = 2;
  const isChosen = ([spelling]) => spelling === chosen[0];
  const rows = (top.some(isChosen) ? top : [...top, chosen]).map((entry) => {
    const [spelling, logprob] = entry;
    const chance = Math.exp(logprob);
    const cells = [
      visible(spelling),
      bar(chance),
      percent(chance),
      logprob.toFixed(2).replace("-0.00", "0.00"),
    ];
    return element("tr", isChosen(entry) ? "chosen" : "", ...cells.map((cell) => element("td", "", cell)));
  });
  return element("table", "", caption, element("tr", "", ...heads), ...rows);
}

function show(span) {
  owner?.removeAttribute("aria-describedby");
  owner = tokensOf.has(span) ? span : null;
  tip.hidden = !owner;
  if (!owner) return;
  owner.setAttribute("aria-describedby", "tip");
  tip.replaceChildren(...tokensOf.get(owner).map(table));
  place();
}

function place() {
  if (!owner.isConnected) return show(null);
  const at = owner.getBoundingClientRect();
  const { width, height } = tip.getBoundingClientRect();
  const fitsBelow = at.bottom + height + 2 * MARGIN < innerHeight;
  tip.style.left = `${Math.max(MARGIN, Math.min(at.left, innerWidth - width - MARGIN))}px`;
  tip.style.top = `${fitsBelow ? at.bottom + MARGIN : Math.max(MARGIN, at.top - height - MARGIN)}px`;
}

// A text is one stop for Tab, and the arrow keys walk its tokens.
function walk(event) {
  if (event.key === "Escape") return show(null);
  if (!event.target.matches(".prose, .prose .token") || event.shiftKey || event.altKey || event.metaKey)
    return;
  const spans = [...event.target.closest(".prose").querySelectorAll(".token")];
  const at = spans.indexOf(event.target);
  const next = spans[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: spans.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  next.tabIndex = -1;
  next.focus();
}

// Whoever hides the colours wants to read in peace, and so does whoever is selecting text.
document.addEventListener("pointerover", (event) => {
  const selecting = event.pointerType === "mouse" && event.buttons;
  show(setting("colours") && !selecting ? event.target : null);
});
document.addEventListener("focusin", ({ target }) => (owner && target.contains(owner)) || show(target));
document.addEventListener("focusout", ({ target }) => target === owner && show(null));
document.addEventListener("keydown", walk);
document.addEventListener("scroll", () => owner && place(), true);
