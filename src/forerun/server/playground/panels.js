// The two side panels. They stand beside the conversation, or in a narrow window cover it.

import { byId } from "./dom.js";

const PANELS = ["chats", "options"];
const narrow = matchMedia("(max-width: 1099px)"); // as in style.css

function show(...open) {
  for (const id of PANELS) {
    byId(id).hidden = !open.includes(id);
    byId(`${id}-toggle`).ariaExpanded = open.includes(id);
  }
  const covered = narrow.matches && open.length > 0;
  byId("scrim").hidden = !covered;
  document.querySelector("main").inert = covered;
}

const opened = () => PANELS.filter((id) => !byId(id).hidden);

export function openPanel(id) {
  show(id, ...(narrow.matches ? [] : opened()));
  byId(id).focus();
}

export function uncover() {
  if (narrow.matches) show();
}

function close(id) {
  show(...opened().filter((other) => other !== id));
  byId(`${id}-toggle`).focus();
}

const arrange = () => show(...(narrow.matches ? [] : PANELS));

for (const id of PANELS) {
  byId(`${id}-toggle`).addEventListener("click", () => (byId(id).hidden ? openPanel(id) : close(id)));
}
document.addEventListener(
  "keydown",
  (event) => event.key === "Escape" && narrow.matches && opened().forEach(close),
);
byId("scrim").addEventListener("click", uncover);
narrow.addEventListener("change", arrange);
arrange();
