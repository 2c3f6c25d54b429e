// The answers that a reload cuts short. A page that is leaving cannot wait for the database, so it leaves them
// with its tab, and the next page puts them in their chats.

import { VERSION } from "./chat.js";
import { loadChat, saveChat } from "./store.js";
import { keepForTab, keptForTab } from "./tab.js";

export function keepUnfinished(chats) {
  const answers = chats.map(({ id, turns }) => {
    const { content, reasoning, tokens } = turns.at(-1).answer;
    return { id, index: turns.length - 1, written: { content, reasoning, tokens } };
  });
  keepForTab("unfinished", JSON.stringify({ version: VERSION, answers }));
}

export async function saveUnfinished() {
  const kept = JSON.parse(keptForTab("unfinished") || null);
  keepForTab("unfinished", "");
  for (const { id, index, written } of kept?.version === VERSION ? kept.answers : []) {
    const chat = await loadChat(id);
    const answer = chat?.turns[index]?.answer;
    if (!answer || answer.tokens.length >= written.tokens.length) continue;
    Object.assign(answer, written);
    await saveChat(chat);
  }
}
