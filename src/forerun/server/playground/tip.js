// The likeliest tokens at a place, shown under the pointer or the keyboard's focus.

import { bar, byId, element } from "./dom.js";
import { guesser } from "./legend.js";

const MARGIN = 8;
const tokensOf = new WeakMap(); // a span has several if they share a character
const tip = byId("tip");
let owner = null;

export const explain = (span, tokens) => tokensOf.set(span, tokens);

function spelled({ token, bytes }) {
  try {
    const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
    return JSON.stringify(bytes ? strict.decode(Uint8Array.from(bytes)) : token);
  } catch {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

function table({ by, scores }) {
  const { style, label } = guesser(by);
  const caption = by === null ? ["Not guessed"] : ["Guessed by ", element("span", `token by-${style}`, label)];
  const listed = scores?.top_logprobs ?? [];
  const chosen = (entry) => spelled(entry) === spelled(scores);
  const rows = (!scores || listed.some(chosen) ? listed : [...listed, scores]).map((entry) => {
    const chance = Math.exp(entry.logprob);
    const cells = [spelled(entry), bar(chance), `${(100 * chance).toFixed(1)}%`, entry.logprob.toFixed(2)];
    return element("tr", chosen(entry) ? "chosen" : "", ...cells.map((cell) => element("td", "", cell)));
  });
  return element("table", "", element("caption", "", ...caption), ...rows);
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
  const at = owner.getBoundingClientRect();
  const { width, height } = tip.getBoundingClientRect();
  const fitsBelow = at.bottom + height + 2 * MARGIN < innerHeight;
  tip.style.left = `${Math.max(MARGIN, Math.min(at.left, innerWidth - width - MARGIN))}px`;
  tip.style.top = `${fitsBelow ? at.bottom + MARGIN : Math.max(MARGIN, at.top - height - MARGIN)}px`;
}

// An answer is one stop for Tab, and the arrow keys walk its tokens.
function walk(event) {
  if (event.key === "Escape") return show(null);
  if (!tokensOf.has(event.target)) return;
  const spans = [...event.target.closest(".answer").querySelectorAll(".token")];
  const at = spans.indexOf(event.target);
  const next = spans[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: spans.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  for (const span of spans) span.tabIndex = span === next ? 0 : -1;
  next.focus();
}

document.addEventListener("pointerover", (event) => show(event.target));
document.addEventListener("focusin", (event) => show(event.target));
document.addEventListener("focusout", () => show(null));
document.addEventListener("keydown", walk);
document.addEventListener("scroll", () => owner && place(), true);
