// The workers, their cache tiers, and the changes of role.

import { byId, make, segments, setChildren, setRows, setText } from "./dom.js";
import { bytes, clock, count, roleName, sentence } from "./format.js";
import { workersOf } from "./server.js";

const ROLES = ["prefill", "decode", "null", ""];
const TONES = { serving: "good", working: "good", lost: "bad", unresponsive: "bad", failing: "bad", unknown: "" };

// Unless the report `isCurrent`, rows keep only their names.
export function showTables(info, isCurrent) {
  const workers = [...workersOf(info), ...(info.absent_workers ?? [])].sort(byRoleAndAddress);
  const tiers = workers.flatMap(worker => (worker.cache_tiers ?? []).map(tier => [tier, worker]));
  const shown = cells => isCurrent ? cells : [...cells.slice(0, 2), state("unknown")];
  setRows("workers", workers.map(worker => shown(workerCells(worker))));
  setRows("tiers", tiers.map(([tier, worker]) => shown(tierCells(tier, worker))));
  byId("tiers-section").hidden = !tiers.length;

  const changes = info.role_changes ?? [];
  byId("changes-section").hidden = !info.auto_balance && !changes.length;
  setText("balancing", isCurrent ? balancingNote(info.auto_balance, changes) : "");
  setChildren(byId("changes"), changes.map(changeItem).reverse());
}

function byRoleAndAddress(one, other) {
  return ROLES.indexOf(one.role) - ROLES.indexOf(other.role) || one.url.localeCompare(other.url);
}

function state(name, ...notes) {
  const word = make("span", `state ${TONES[name] ?? "warning"}`, name);
  return [word, " ", make("div", "note", notes.filter(Boolean).map(sentence).join(" "))];
}

function gauge(amounts, total, caption) {
  return [make("div", "bar", ...segments(amounts, total)), make("div", "note", caption)];
}

function workerCells(worker) {
  const names = [[roleName(worker.role)], [worker.url]];
  if (!worker.kv_pages) {
    const left = worker.time && `left at ${clock(worker.time)}`;
    return [...names, state(worker.state, worker.reason, left, !worker.member && "it is not expected back")];
  }
  const { held, cached, total } = worker.kv_pages;
  const pages = gauge({ held, cached }, total, `${count(held)} held and ${count(cached)} cached, of ${count(total)}`);
  const isLeaving = worker.member === false;
  const ownState = isLeaving ? state("leaving", "it was removed, and is finishing its requests") : state(worker.state);
  return [...names, ownState, [count(worker.running_requests)], [count(worker.queued_requests)], pages];
}

function tierCells(tier, worker) {
  const caption = `${bytes(tier.used_bytes)} of ${bytes(tier.capacity_bytes)}`;
  return [
    [tier.name],
    [worker.url],
    state(tier.problem ? "failing" : "working", tier.problem),
    [count(tier.read_tokens)],
    gauge({ held: tier.used_bytes }, tier.capacity_bytes, caption),
  ];
}

function balancingNote(isAutomatic, changes) {
  const mode = `Automatic balancing is ${isAutomatic ? "on" : "off"}.`;
  return `${mode} ${changes.length ? "The latest change is first." : "No role has changed yet."}`;
}

function changeItem(change) {
  const move = `${clock(change.time)}: ${change.url} went from ${roleName(change.from)} to ${roleName(change.to)}. `;
  return make("li", "", move, make("div", "note", sentence(change.reason)));
}
