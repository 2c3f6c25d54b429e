// The conversation, and the controls that drive it.

import { Answer } from "./answer.js";
import { chatChunks, modelName } from "./api.js";
import { Comparison } from "./comparison.js";
import { byId, element } from "./dom.js";
import { showLegend } from "./legend.js";

const NEAR_END = 60; // pixels: a reader who has scrolled farther up is left there
const message = byId("message");
let history = [];
let running = null; // the AbortController of the turn in progress

const key = () => byId("key").value.trim();
const numberIn = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);

function showError(error) {
  byId("error").hidden = !error;
  byId("error").textContent = error?.message ?? "";
}

function showProgress(answer) {
  byId("speed").textContent = answer?.speed?.toFixed(1) ?? "–";
  showLegend(answer?.counts);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = byId("compare").disabled = byId("clear").disabled = Boolean(controller);
  byId("stop").hidden = !controller;
}

function following(change) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function requestFor(content) {
  const system = byId("system").value;
  return {
    model: byId("model").textContent || "default",
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...history, { role: "user", content }],
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
    seed: numberIn("seed") ?? Math.floor(Math.random() * 1e6),
  };
}

async function fill(answer, request, speculate) {
  for await (const chunk of chatChunks({ ...request, speculate }, key(), running.signal)) {
    following(() => answer.add(chunk));
    showProgress(answer);
  }
  following(() => answer.end());
}

async function takeTurn(comparing) {
  const content = message.value;
  // Drafters that remember an earlier answer would make a comparison unfair.
  const request = { ...requestFor(content), ...(comparing && { cache_prompt: false }) };
  const reply = comparing ? new Comparison(request.seed) : new Answer(request.seed);
  const answer = comparing ? reply.on : reply;
  const turn = element("article", "", element("div", "question", content), reply.view);
  byId("thread").append(turn);
  turn.scrollIntoView({ block: "end" });
  message.value = "";
  message.focus();
  showError(null);
  setRunning(new AbortController());
  try {
    await fill(answer, request, comparing || byId("speculate").checked);
    if (comparing) await fill(reply.off, request, false);
  } catch (error) {
    if (!running.signal.aborted) showError(error);
    if (error.status === 401) byId("key").focus();
  }
  setRunning(null);
  if (!answer.ids.length) {
    turn.remove();
    message.value = [content, message.value].filter(Boolean).join("\n");
    return;
  }
  following(() => (comparing ? [reply.on, reply.off, reply] : [reply]).forEach((part) => part.end()));
  showProgress(answer);
  history.push({ role: "user", content }, { role: "assistant", content: answer.text });
}

async function connect() {
  const asked = key();
  const outcome = await modelName(asked).catch((error) => error);
  if (asked !== key()) return;
  if (outcome instanceof Error) return showError(outcome);
  byId("model").textContent = outcome;
  showError(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && message.value.trim() && byId("settings").reportValidity()) {
    takeTurn(event.submitter === byId("compare"));
  }
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => {
  running?.abort();
  message.focus();
});
byId("clear").addEventListener("click", () => {
  history = [];
  byId("thread").replaceChildren();
  showError(null);
  showProgress(null);
  message.focus();
});
byId("examples").addEventListener("click", (event) => {
  if (event.target.matches("button")) message.value = event.target.textContent;
  message.focus();
});
byId("settings").addEventListener("submit", (event) => event.preventDefault());
byId("key").addEventListener("change", connect);

showLegend();
connect();
