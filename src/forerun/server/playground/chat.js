// A chat as it is stored. Its turns form a tree, so that a retry or an edit adds a version and loses nothing.
//
//   version, id, title, updated
//   revision  how often it has been saved, by which a tab sees that another has written
//   last      the index of the last turn that is shown
//   turns     each {parent, question, pictures, skipped, answer, plain}. `skipped` is how many of the first
//             turns the model no longer reads, and `plain` is a comparison's answer without speculation.

export const VERSION = 1;
const TITLE = 80; // characters

// `crypto.randomUUID` is missing over plain http.
export const newId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(3)), (x) => x.toString(36)).join("");

export const newChat = () => ({
  version: VERSION,
  id: newId(),
  title: "",
  updated: 0,
  revision: 0,
  last: null,
  turns: [],
});

export function addTurn(chat, turn) {
  chat.last = chat.turns.push(turn) - 1;
  chat.title ||= [...turn.question.trim().slice(0, 2 * TITLE)].slice(0, TITLE).join("") || "A picture";
  chat.updated = Date.now();
}

// The turns from the first to the one at this index.
export function pathTo(chat, index) {
  const path = [];
  for (let at = index; at !== null; at = chat.turns[at].parent) path.push(chat.turns[at]);
  return path.reverse();
}

export const versionsOf = (chat, turn) => chat.turns.filter((other) => other.parent === turn.parent);

// Shows this turn, and the newest of what followed it.
export function showVersion(chat, turn) {
  chat.last = chat.turns.indexOf(turn);
  for (let next; (next = chat.turns.findLastIndex((other) => other.parent === chat.last)) >= 0;)
    chat.last = next;
}

// The earlier turns that the model reads. In a comparison there are none: the drafters would copy from them.
export function historyOf(chat, turn) {
  return turn.plain
    ? []
    : pathTo(chat, turn.parent)
        .slice(turn.skipped)
        .filter(({ answer }) => answer.tokens.length);
}

// The `skipped` that leaves out the older half of that history.
export function halved(chat, turn) {
  const history = historyOf(chat, turn);
  return pathTo(chat, turn.parent).indexOf(history[Math.ceil(history.length / 2) - 1]) + 1;
}

function userMessage({ question, pictures }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question };
}

export function messagesFor(chat, turn, system) {
  return [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...historyOf(chat, turn).flatMap((x) => [
      userMessage(x),
      { role: "assistant", content: x.answer.content },
    ]),
    userMessage(turn),
  ];
}

// Gives a stored record back, or says why this page cannot show it.
export function checked(chat) {
  if (chat.version > VERSION) throw new Error("a newer forerun wrote it");
  const before = (index, end) => index === null || (Number.isInteger(index) && index >= 0 && index < end);
  const isAnswer = (x) =>
    typeof x?.content === "string" && typeof x.reasoning === "string" && Array.isArray(x.tokens);
  const isTurn = (x, i) =>
    before(x?.parent, i) && Array.isArray(x.pictures) && [x.answer, x.plain ?? x.answer].every(isAnswer);
  if (!Array.isArray(chat.turns) || !chat.turns.every(isTurn) || !before(chat.last, chat.turns.length)) {
    throw new Error("it is damaged");
  }
  return chat;
}
