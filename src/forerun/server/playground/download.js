// A chat as a Markdown file, for keeping outside of the browser.

import { pathTo } from "./chat.js";
import { element } from "./dom.js";

const KEPT = 60_000; // milliseconds that the browser has to fetch the file

function section({ question, pictures, answer }) {
  const reasoning = answer.reasoning && answer.reasoning.replace(/^/gm, "> ");
  const shown = pictures.map((url) => `![](${url})`);
  return ["## You", ...shown, question, `## ${answer.model}`, reasoning, answer.content]
    .filter(Boolean)
    .join("\n\n");
}

export function download(chat) {
  const text = `${pathTo(chat, chat.last).map(section).join("\n\n")}\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  Object.assign(element("a"), {
    href,
    download: `${chat.title.replace(/[^\p{L}\p{N}]+/gu, " ").trim() || "Chat"}.md`,
  }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT);
}
