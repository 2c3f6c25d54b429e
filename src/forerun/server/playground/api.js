// The server. All but Markdown goes through the same routes that any OpenAI client uses.

import { setting } from "./settings.js";

export const BAD_KEY = "invalid_api_key";
export const OVERFLOW = "context_length_exceeded";

class Refusal extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

async function call(path, body, signal) {
  const key = setting("key").trim();
  if (/[^\x20-\x7e]/.test(key)) throw new Refusal("An API key can hold only ASCII characters.", BAD_KEY);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const posted = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { ...posted, headers, signal }).catch(() => {
    throw new Refusal("The server does not answer. Is it running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Refusal(key ? "The server refused this API key." : "This server needs an API key.", BAD_KEY);
  }
  const error = (await response.json().catch(() => null))?.error;
  throw new Refusal(error?.message ?? `The server answered ${response.status}.`, error?.code);
}

const json = async (path, body) => (await call(path, body)).json();

export const listModels = async () => (await json("v1/models")).data;
export const findModel = (name) => json(`v1/models/${encodeURIComponent(name)}`);
export const parseMarkdown = async (text) => (await json("playground/markdown", { text })).blocks;

export async function* chatChunks(request, signal) {
  const extras = { stream: true, logprobs: true, top_logprobs: 5, return_guesses: true, timings: true };
  const response = await call("v1/chat/completions", { ...request, ...extras }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Refusal("The connection to the server broke before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice(5).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}
