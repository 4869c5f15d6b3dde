// The banner's account of the server: a state, a sentence about it, and the problems.

import { counted, roleName, sentence } from "./format.js";
import { Refusal, isBalancer, workersOf } from "./server.js";

const STATES = {
  draining: ["warning", "Draining", "It takes no new requests, and stops when those under way are done."],
  cordoned: ["warning", "Cordoned", "Balancers send it no new requests."],
  unavailable: ["bad", "Not serving", "The balancer is up, but no worker can take a request."],
};

function verdict(tone, state, detail, problems = []) {
  return { tone, state, detail, problems };
}

export function verdictOnReport(info) {
  const problems = problemsOf(info);
  if (info.state in STATES) return verdict(...STATES[info.state], problems);
  if (problems.length) return verdict("warning", `Serving, with ${counted(problems.length, "problem")}`, "", problems);
  return verdict("good", "Serving", "");
}

// `lastInfo` is the last report that came, if any has.
export function verdictOnFailure(error, lastInfo) {
  if (error.name === "TimeoutError") {
    return verdict("bad", "Not answering", "The server may be frozen, overloaded or cut off.");
  }
  if (error instanceof Refusal && error.needsKey) {
    return verdict("warning", "Locked", "This server needs its API key.");
  }
  if (error instanceof Refusal && error.error) {
    return verdict("bad", "Not serving", sentence(error.message));
  }
  if (error instanceof Refusal) {
    return verdict("bad", "Unreachable", `A proxy answered in the server's place, with status ${error.status}.`);
  }
  if (lastInfo?.state === "draining") {
    return verdict("bad", "Stopped", "The server was draining, and has now gone.");
  }
  return verdict("bad", "Unreachable", "The server has stopped, or the network to it is down.");
}

function problemsOf(info) {
  const absent = info.absent_workers ?? [];
  // An absent worker's own entry says more than the balancer's line about it.
  const problems = (info.problems ?? []).filter(line => !absent.some(worker => line.startsWith(`${worker.url}: `)));
  for (const worker of absent.filter(worker => worker.member && worker.state !== "rejoining")) {
    const kind = worker.role ? `${roleName(worker.role)} worker` : "worker";
    problems.push(`The ${kind} at ${worker.url}: ${worker.reason}.`);
  }
  for (const worker of workersOf(info)) {
    for (const tier of (worker.cache_tiers ?? []).filter(tier => tier.problem)) {
      problems.push(`The ${tier.name} tier of ${worker.url} is failing.`);
    }
  }
  if (isBalancer(info) && info.state === "serving" && lacksPrefill(info)) {
    problems.push("No prefill worker is serving, so decode workers compute the prompts.");
  }
  return problems;
}

function lacksPrefill(info) {
  const roles = workersOf(info).filter(worker => worker.state === "serving").map(worker => worker.role);
  return roles.includes("decode") && !roles.includes("prefill");
}
