// Buttons that copy. `navigator.clipboard` is missing over plain http, as on a LAN, so they do without it.

import { element, icon, iconButton } from "./dom.js";
import { notify } from "./notices.js";

const SHOWN = 1500; // milliseconds that the tick stays

function copy(text) {
  const field = element("textarea", "unseen");
  field.value = text;
  field.readOnly = true;
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  return copied;
}

export function copyButton(label, text) {
  const made = iconButton("copy", label, () => {
    const copied = copy(text());
    made.focus({ preventScroll: true });
    if (!copied) return notify("clipboard", "The browser did not allow copying. Select the text instead.");
    made.replaceChildren(icon("done"));
    setTimeout(() => made.replaceChildren(icon("copy")), SHOWN);
  });
  return made;
}
