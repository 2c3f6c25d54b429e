// The server, through the same routes that any OpenAI client uses.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  if (/[^\x20-\x7e]/.test(key)) throw new Refusal("An API key can hold only ASCII characters.", 401);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Refusal("The server does not answer. Is it running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Refusal(key ? "The server refused this API key." : "This server needs an API key.", 401);
  }
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function modelName(key) {
  const asked = new URLSearchParams(location.search).get("model");
  if (asked) return (await (await call(`v1/models/${encodeURIComponent(asked)}`, key)).json()).id;
  const models = (await (await call("v1/models", key)).json()).data.filter((x) => x.task === "generate");
  if (!models.length) throw new Refusal("This server has no chat model; get one with `forerun pull`.");
  return (models.find((x) => x.status.value === "loaded") ?? models[0]).id;
}

export async function* chatChunks(request, key, signal) {
  const extras = { stream: true, logprobs: true, top_logprobs: 5, return_guesses: true, timings: true };
  const body = JSON.stringify({ ...request, ...extras, return_token_ids: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      if (signal.aborted) throw error;
      return { done: true };
    });
    if (done) throw new Refusal("The connection closed before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice(5).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
    }
  }
}
