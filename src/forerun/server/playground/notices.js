// What went wrong outside of any answer, just above the message field. There is one notice for each topic.

import { byId, element, iconButton } from "./dom.js";

const shown = new Map();

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

export function notify(topic, text, action = null) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  dismiss(topic);
  const words = element("span", "", text);
  words.role = "alert";
  shown.set(
    topic,
    element(
      "div",
      "notice",
      words,
      action,
      iconButton("close", "Dismiss", () => dismiss(topic)),
    ),
  );
  byId("notices").append(shown.get(topic));
}
