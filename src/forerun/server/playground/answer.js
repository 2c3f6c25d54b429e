// An answer as it is stored, and how a stream's chunks add to it.
//
//   model, seed         what it was asked with
//   content, reasoning  its two texts
//   tokens              each {id, by, chosen, top, content, reasoning}: who guessed it; it and the likeliest
//                       as [spelling, log-probability]; and the lengths of the two texts after it
//   ending              "stop", "length", "context", "stopped" or "failed"; null until then
//   error               {message, code}, if it failed
//   timings             the server's, once it has ended

export function newAnswer({ model, seed }) {
  return { model, seed, content: "", reasoning: "", tokens: [], ending: null, error: null, timings: null };
}

function scored({ token, bytes, logprob }) {
  try {
    const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
    return [bytes ? strict.decode(Uint8Array.from(bytes)) : token, logprob];
  } catch {
    return [bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join(""), logprob];
  }
}

export function addChunk(answer, chunk) {
  answer.timings = chunk.timings ?? answer.timings;
  const choice = chunk.choices?.[0];
  if (!choice) return;
  answer.ending = choice.finish_reason ?? answer.ending;
  answer.content += choice.delta?.content ?? "";
  answer.reasoning += choice.delta?.reasoning_content ?? "";
  (choice.token_ids ?? []).forEach((id, i) => {
    const scores = choice.logprobs.content[i];
    answer.tokens.push({
      id,
      by: choice.guessed_by[i],
      chosen: scored(scores),
      top: scores.top_logprobs.map(scored),
      content: answer.content.length,
      reasoning: answer.reasoning.length,
    });
  });
}

// Of the prompt and the answer together.
export const totalTokens = ({ timings }) => timings.cache_n + timings.prompt_n + timings.predicted_n;

// Tokens a second, from the first token to the last, by the server's clock.
export const finalSpeed = (answer) => answer.timings?.predicted_per_second || null;
