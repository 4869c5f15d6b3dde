// "Try it": one prompt, its response as it comes, and how it ended.

import { byId, make, segments, setText } from "./dom.js";
import { counted, duration, sentence } from "./format.js";
import { Refusal, chatChunks } from "./server.js";

const STAGES = ["queued", "prefilling", "transferring", "decoding"];
const STALL_MS = 5000;
const NEAR_END_PIXELS = 8;
// With no max_tokens, only the model, its context or the Stop button ends a response.
const OPTIONS = { temperature: 0, stream: true, logprobs: true, return_step_lengths: true };

let current = null;  // the AbortController of the request under way
let scrollIsDue = false;

class UnreadableFile extends Error {}

export function setUpChat() {
  byId("chat").addEventListener("submit", event => {
    event.preventDefault();
    send();
  });
  byId("prompt").addEventListener("keydown", event => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("chat").requestSubmit();
  });
  document.addEventListener("keydown", event => {
    if (event.key === "Escape" && !event.isComposing) current?.abort();
  });
  byId("stop").addEventListener("click", () => current?.abort());
  byId("detach").addEventListener("click", () => { byId("pictures").value = ""; });
}

async function send() {
  const text = byId("prompt").value;
  const files = [...byId("pictures").files];
  const isEmpty = !text.trim() && !files.length;
  byId("prompt").setAttribute("aria-invalid", isEmpty);
  setText("error", isEmpty ? "Write a prompt first." : "");
  if (isEmpty) {
    byId("prompt").focus();
    return;
  }

  current?.abort();
  const own = new AbortController();
  current = own;
  byId("response").replaceChildren();
  byId("response").hidden = true;
  byId("report").hidden = true;
  byId("stop").hidden = false;
  setText("progress", "Waiting for the first token…");

  let progress = "";
  let problem = "";
  try {
    const messages = [{ role: "user", content: await content(text, files) }];
    progress = await receive(chatChunks({ ...OPTIONS, messages }, own.signal));
  } catch (error) {
    if (own.signal.aborted) {
      progress = `Stopped after ${tokensShown()}.`;
    } else {
      problem = explain(error, files);
    }
  }
  if (current !== own) return;
  current = null;
  setText("progress", progress);
  setText("error", problem);
  if (document.activeElement === byId("stop")) byId("send").focus();
  byId("stop").hidden = true;
}

async function content(text, files) {
  if (!files.length) return text;
  return [...await Promise.all(files.map(imagePart)), { type: "text", text }];
}

function imagePart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(new UnreadableFile(`${file.name} could not be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

// Shows the tokens, one element each, and gives a sentence on how the response ended.
async function receive(chunks) {
  const decoder = new TextDecoder();
  let stall = null;
  try {
    for await (const chunk of chunks) {
      clearTimeout(stall);
      stall = setTimeout(() => setText("progress", "No token has come for a while. Still waiting…"), STALL_MS);
      setText("progress", "Responding…");
      const [choice] = chunk.choices;
      const entries = choice.logprobs?.content ?? [];
      append(entries.map(entry => decoder.decode(new Uint8Array(entry.bytes), { stream: true })));
      if (choice.finish_reason) return finish(choice.finish_reason, chunk.pdspec[0]);
    }
  } finally {
    clearTimeout(stall);
  }
  throw new Error("the stream ended before the response did");
}

// The view follows the text, unless the reader has scrolled back. It is measured once a frame, as that needs a layout.
function append(texts) {
  const response = byId("response");
  response.hidden = false;
  if (!scrollIsDue) {
    scrollIsDue = true;
    const follows = response.scrollHeight - response.scrollTop - response.clientHeight < NEAR_END_PIXELS;
    requestAnimationFrame(() => {
      scrollIsDue = false;
      if (follows) response.scrollTop = response.scrollHeight;
    });
  }
  for (const text of texts) response.append(make("span", "", text));
}

function tokensShown() {
  return counted(byId("response").childElementCount, "token");
}

function finish(reason, report) {
  const response = byId("response");
  const length = `${tokensShown()} in ${counted(report.step_lengths.length, "step")}`;
  // Each step ends with the target's own token; those before it in the step were drafted.
  const drafted = report.step_lengths.flatMap(n => Array.from({ length: n }, (_, index) => index < n - 1));
  [...response.children].forEach((token, index) => {
    if (drafted[index]) token.replaceWith(make("mark", "", token.textContent));
  });
  showStages(report);
  if (reason === "length") return `Cut off after ${length}: the model's context is full.`;
  if (reason === "abort") return `Cut off after ${length}: the request was aborted on the server.`;
  response.lastElementChild?.remove();  // the end token
  return `Done: ${length}.`;
}

function showStages(report) {
  const seconds = Object.fromEntries(STAGES.map(name => [name, report[`${name}_seconds`]]));
  const total = STAGES.reduce((sum, name) => sum + seconds[name], 0);
  const legend = STAGES.map(name => make("li", "", make("span", name), `${name} ${duration(seconds[name])}`));
  byId("stages").replaceChildren(...segments(seconds, total));
  byId("timing").replaceChildren(...legend);
  byId("report").hidden = false;
}

function explain(error, files) {
  if (error instanceof UnreadableFile) return error.message;
  const cause = error instanceof Refusal ? refusalCause(error, files) : "The connection to the server failed.";
  if (!byId("response").childElementCount) return cause;
  return `The response broke off after ${tokensShown()}. ${cause}`;
}

function refusalCause(refusal, files) {
  const { error, status, message } = refusal;
  if (status === 413) return "The prompt is too large for a proxy before the server.";
  if (!error) return `A proxy answered in the server's place, with status ${status}.`;
  if (refusal.needsKey) return "The server refused the API key.";
  if (status === 429) return "The server is too busy. Try again in a moment.";
  if (error.code === "context_length_exceeded") {
    const limit = message.match(/context length \((\d+) tokens/);
    const room = limit ? `, which has room for ${counted(Number(limit[1]), "token")} with the response` : "";
    return `The prompt is too long for this model${room}. Shorten it.`;
  }
  // The API's messages start with a field of the request, which means nothing to someone who did not write it.
  const problem = error.param ? message.replace(`${error.param}: `, "") : message;
  const file = files[error.param?.match(/^messages\.0\.content\.(\d+)/)?.[1]];
  if (file) return `${file.name} ${problem}.`;
  return error.param ? `The server refused this prompt: ${problem}.` : sentence(problem);
}
