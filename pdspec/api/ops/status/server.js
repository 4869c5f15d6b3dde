// Calls to the server that gave this page.

let key = "";

// An answer other than the one asked for. `error` is pdspec's own, and is missing if a proxy answered.
export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `status ${status}`);
    this.status = status;
    this.error = error;
  }

  get needsKey() {
    return this.error?.type === "authentication_error";
  }
}

export function useKey(text) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  key = Array.from(new TextEncoder().encode(text), byte => String.fromCharCode(byte)).join("");
}

async function call(path, contentType, options) {
  // Authorization is left for a proxy's own login.
  const headers = { ...options.headers, ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok && response.headers.get("content-type")?.startsWith(contentType)) return response;
  const body = await response.json().catch(() => null);
  const isOwn = typeof body?.error?.message === "string" && "param" in body.error;
  throw new Refusal(response.status, isOwn ? body.error : undefined);
}

export async function serverInfo(signal) {
  const response = await call("server_info", "application/json", { signal });
  const info = await response.json();
  if (!info?.traffic) throw new Refusal(response.status);
  return info;
}

export async function* chatChunks(body, signal) {
  const headers = { "content-type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal };
  const response = await call("v1/chat/completions", "text/event-stream", options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: {"))) {
      signal.throwIfAborted();
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.code, chunk.error);
      yield chunk;
    }
  }
}

export function isBalancer(info) {
  return "prefill" in info;
}

// Those that gave a report.
export function workersOf(info) {
  return isBalancer(info) ? [...info.prefill, ...info.decode] : [info];
}
