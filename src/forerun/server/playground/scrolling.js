// Keeps the end of the conversation in view as it grows, unless the reader has scrolled up.

import { byId } from "./dom.js";

const NEAR_END = 40; // pixels
const scroller = byId("scroller");
let following = true;
let before = 0;

function follow() {
  if (following && byId("thread").firstChild) scroller.scrollTop = scroller.scrollHeight;
  before = scroller.scrollTop;
  byId("to-end").hidden = following || atEnd();
}

const atEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;

export function setFollowing(value) {
  following = value;
  follow();
}

scroller.addEventListener("scroll", () => {
  const [top, end] = [scroller.scrollTop, scroller.scrollHeight - scroller.clientHeight];
  if (top < before && top < end - 1)
    following = false; // text that shrinks moves it too, but only to the end
  else if (top > before && atEnd()) following = true;
  before = top;
  byId("to-end").hidden = following || atEnd();
});
scroller.addEventListener(
  "click",
  ({ target }) => target.closest("summary, .asked button") && setFollowing(false),
);
byId("to-end").addEventListener("click", () => setFollowing(true));
const sizes = new ResizeObserver(follow);
sizes.observe(byId("thread"));
sizes.observe(scroller);
