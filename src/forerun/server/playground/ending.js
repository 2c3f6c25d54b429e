// Why an answer ended, if that was not the model's own choice, and the ways on.

import { totalTokens } from "./answer.js";
import { BAD_KEY, OVERFLOW } from "./api.js";
import { historyOf } from "./chat.js";
import { button, counted, element } from "./dom.js";
import { askForKey } from "./settings.js";

function note(className, text, ...buttons) {
  const words = element("span", "", text);
  if (className === "failed") words.role = "alert";
  return element("div", `ending ${className}`, words, ...buttons);
}

function contextFull(chat, turn, answer, actions) {
  const { error } = answer;
  const hasHistory = historyOf(chat, turn).length > 0;
  // The refusal is in OpenAI's words, which give the context and then the prompt's length.
  const [most, needed] = error?.message.match(/\d+/g)?.map(Number) ?? [totalTokens(answer)];
  const subject = hasHistory ? "This chat" : "This message";
  const cause = error
    ? `${subject} has ${counted(needed, "token")}, and the model can read ${counted(most, "token")}.`
    : `The answer was cut at ${counted(most, "token")} in all, the most that the model can read.`;
  const advice = hasHistory ? "" : " Ask for less, or start the server with a larger --context.";
  const makeRoom =
    hasHistory && button("Go on without the oldest messages", () => actions.again(turn, { makeRoom: true }));
  return note(
    "failed",
    `The context is full. ${cause}${advice}`,
    makeRoom,
    button("Start a new chat", actions.startChat),
  );
}

// For a turn that is no longer being answered.
export function endingOf(chat, turn, actions) {
  const answer = turn.plain && turn.answer.timings ? turn.plain : turn.answer;
  const { ending, error, tokens } = answer;
  if (ending === "context" || error?.code === OVERFLOW) return contextFull(chat, turn, answer, actions);
  if (error)
    return note(
      "failed",
      `Failed: ${error.message}`,
      error.code === BAD_KEY && button("Enter the key", askForKey),
    );
  if (ending === "length")
    return note("", `Cut at ${counted(tokens.length, "token")}. A larger Max tokens allows more.`);
  if (ending === "stopped") return note("", "You stopped this answer.");
  return ending ? null : note("", "Unfinished: its page was closed, or another tab is still writing it.");
}
