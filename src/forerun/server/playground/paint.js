// A stretch of an answer's text as spans, each in the colour of who guessed its token.

import { element } from "./dom.js";
import { guesser } from "./legend.js";
import { explain } from "./tip.js";

// The first token that takes this part of the answer past the offset.
function tokenAt(tokens, part, offset) {
  let [low, high] = [0, tokens.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (tokens[middle][part] > offset) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The token, after those before it that gave no text of their own, such as the first bytes of an emoji.
function withSilent(tokens, index) {
  const length = (i) => (i < 0 ? 0 : tokens[i].content + tokens[i].reasoning);
  let first = index;
  while (first > Math.max(index - 3, 0) && length(first - 1) === length(first - 2)) first--;
  return tokens.slice(first, index + 1);
}

// `text` is what stands at `start` in that part, "content" or "reasoning".
export function paint({ tokens }, part, start, text) {
  const painted = new DocumentFragment();
  let done = 0;
  for (let i = tokenAt(tokens, part, start); done < text.length && i < tokens.length; i++) {
    const piece = text.slice(done, tokens[i][part] - start);
    if (!piece) continue;
    const span = element("span", `token by-${guesser(tokens[i].by).style}`, piece);
    explain(span, withSilent(tokens, i));
    painted.append(span);
    done += piece.length;
  }
  if (done < text.length) painted.append(text.slice(done));
  return painted;
}
