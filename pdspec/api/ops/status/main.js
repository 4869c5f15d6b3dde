// Polls the server, and shows either its report or why there is none.

import { setUpChat } from "./chat.js";
import { byId, make, setChildren, setText } from "./dom.js";
import { clearFigures, showFigures } from "./figures.js";
import { clock } from "./format.js";
import { isBalancer, serverInfo, useKey, workersOf } from "./server.js";
import { showTables } from "./tables.js";
import { verdictOnFailure, verdictOnReport } from "./verdict.js";

const POLL_MS = 1000;
const PATIENCE_MS = 4000;  // a balancer itself waits 2 s for a frozen worker
const CONNECTING = { tone: "", state: "Connecting", detail: "", problems: [] };

let last = null;  // the last report, as { info, at }
let currentPoll = null;  // its AbortController
let nextPoll = null;  // its timer
let hasKey = false;

// Starts a poll now, in place of any that is under way or due.
async function poll() {
  clearTimeout(nextPoll);
  currentPoll?.abort();
  const own = new AbortController();
  currentPoll = own;
  const patience = setTimeout(() => own.abort(new DOMException("no answer", "TimeoutError")), PATIENCE_MS);
  const { info, error } = await serverInfo(own.signal).then(info => ({ info }), error => ({ error }));
  clearTimeout(patience);
  if (currentPoll !== own) return;
  nextPoll = setTimeout(poll, POLL_MS);
  if (info) {
    showReport(info);
  } else {
    showFailure(error);
  }
}

function showVerdict({ tone, state, detail, problems }) {
  document.title = `${state} · pdspec`;
  byId("banner").className = tone;
  setText("state", state);
  setText("detail", detail);
  setChildren(byId("problems"), problems.map(problem => make("li", "", problem)));
}

function showReport(info) {
  last = { info, at: Date.now() };
  showVerdict(verdictOnReport(info));
  showFigures(info);
  showTables(info, true);
  byId("last-answer").hidden = true;

  const workers = workersOf(info);
  if (workers.length) {
    setText("model", [...new Set(workers.map(worker => worker.served_model_name))].join(", "));
    byId("attach").hidden = !workers.some(worker => worker.has_image_understanding);
  }
  const takesClients = isBalancer(info) || info.role === "null";
  byId("one-role").hidden = takesClients;
  for (const element of document.querySelectorAll(".needs-clients")) element.hidden = !takesClients;
  setLocked(false);
}

function showFailure(error) {
  showVerdict(verdictOnFailure(error, last?.info));
  withdrawFigures();
  if (error.needsKey) {
    setLocked(true);
    setText("key-error", hasKey ? "That key was refused. Check it, and try again." : "");
    byId("key").setAttribute("aria-invalid", hasKey);
  }
}

function withdrawFigures() {
  clearFigures();
  if (!last) return;
  showTables(last.info, false);
  setText("last-answer", `The last report came at ${clock(last.at / 1000)}. This page keeps trying.`);
  byId("last-answer").hidden = false;
}

// The focus follows, since it would be lost with the part that is hidden.
function setLocked(isLocked) {
  const wasLocked = !byId("unlock").hidden;
  byId("unlock").hidden = !isLocked;
  byId("content").hidden = isLocked;
  if (isLocked && !wasLocked) byId("key").focus();
  if (wasLocked && !isLocked) byId("workers-heading").focus({ preventScroll: true });
}

byId("unlock").addEventListener("submit", event => {
  event.preventDefault();
  const key = byId("key").value.trim();
  useKey(key);
  hasKey = Boolean(key);
  setText("key-error", "");  // so that a second refusal is announced too
  byId("key").focus();
  byId("key").select();
  poll();
});

// A hidden tab's timers are slowed or stopped, so what it shows on its return may be old.
document.addEventListener("visibilitychange", () => {
  if (document.hidden || !last || Date.now() - last.at < PATIENCE_MS) return;
  showVerdict(CONNECTING);
  withdrawFigures();
  poll();
});

showVerdict(CONNECTING);
setUpChat();
poll();
