// Has the server answer a turn. Each chat may have one under way, which goes on while another chat is open.

import { addChunk, newAnswer, totalTokens } from "./answer.js";
import { chatChunks, findModel, OVERFLOW } from "./api.js";
import { addTurn, halved, historyOf, messagesFor } from "./chat.js";
import { isLoaded } from "./models.js";
import { sampling, setting } from "./settings.js";

const controllers = new Map(); // by chat
const underWay = new WeakMap(); // by answer: {asked, first, heard, loading}, with times of `performance.now`

export const isAnswering = (chat) => controllers.has(chat);
export const anyAnswering = () => controllers.size > 0;
export const anyComparing = () => [...controllers.keys()].some((chat) => chat.turns.at(-1).plain);
export const progressOf = (answer) => underWay.get(answer);
export const stop = (chat) => controllers.get(chat)?.abort();

// The server has one name for every limit, and a model may have a limit of its own.
async function filledContext(answer, { model, max_tokens: most }) {
  if (answer.tokens.length === most) return false;
  return totalTokens(answer) >= ((await findModel(model).catch(() => null))?.max_model_len ?? 0);
}

async function fill(answer, request, signal, changed) {
  const progress = Object.assign(underWay.get(answer), { asked: performance.now() });
  changed();
  try {
    for await (const chunk of chatChunks(request, signal)) {
      addChunk(answer, chunk);
      progress.loading = false;
      if (answer.tokens.length) progress.heard = performance.now();
      progress.first ??= progress.heard;
      changed();
    }
    if (answer.ending === "length" && (await filledContext(answer, request))) answer.ending = "context";
  } catch ({ message, code = null }) {
    Object.assign(
      answer,
      signal.aborted ? { ending: "stopped" } : { ending: "failed", error: { message, code } },
    );
  }
}

async function compare(turn, request, signal, changed) {
  await fill(turn.answer, { ...request, cold_start: true, speculate: true }, signal, changed);
  underWay.delete(turn.answer);
  if (!turn.answer.timings) turn.plain.ending = "stopped";
  else await fill(turn.plain, { ...request, cold_start: true, speculate: false }, signal, changed);
}

// Adds the turn at once, calls `changed` as it grows, and gives it back when it has ended.
// With `makeRoom`, the oldest turns are left out until the rest fits the context.
export async function ask(
  chat,
  model,
  { parent, question, pictures, skipped, compare: comparing, makeRoom },
  changed,
) {
  const [request, system] = [{ model: model.id, ...sampling() }, setting("system")];
  const turn = {
    parent,
    question,
    pictures,
    skipped,
    answer: newAnswer(request),
    plain: comparing ? newAnswer(request) : null,
  };
  const asked = () => ({ ...request, messages: messagesFor(chat, turn, system) });
  const { signal } = controllers.set(chat, new AbortController()).get(chat);
  underWay.set(turn.answer, { loading: !isLoaded(model) });
  if (comparing) underWay.set(turn.plain, {});
  addTurn(chat, turn);
  if (comparing) {
    await compare(turn, asked(), signal, changed);
  } else {
    do {
      if (makeRoom) turn.skipped = halved(chat, turn);
      Object.assign(turn.answer, newAnswer(request));
      await fill(turn.answer, asked(), signal, changed);
    } while (makeRoom && turn.answer.error?.code === OVERFLOW && historyOf(chat, turn).length);
  }
  for (const answer of [turn.answer, turn.plain]) underWay.delete(answer);
  controllers.delete(chat);
  return turn;
}
