// The tiles. Each mean is the growth of one running total over that of another, between two recent polls.

import { NO_FIGURE, setText } from "./dom.js";
import { count, duration } from "./format.js";
import { isBalancer, workersOf } from "./server.js";

const SPEED_SECONDS = 2;
const MEAN_SECONDS = 10;
const TILES = ["rate", "each", "first", "accepted", "live"];

let history = [];  // of { info, at }, oldest first

export function clearFigures() {
  history = [];
  for (const id of TILES) setText(id, NO_FIGURE);
}

export function showFigures(info) {
  const at = Date.now();
  history = history.filter(poll => at - poll.at < (MEAN_SECONDS + 0.5) * 1000);
  // Totals start again with a process, and one address may lead to several replicas.
  const earlier = history.map(poll => poll.info).filter(other => other.boot_id === info.boot_id);
  history.push({ info, at });

  const age = other => info.traffic.uptime_seconds - other.traffic.uptime_seconds;
  const recent = earlier.find(other => age(other) < SPEED_SECONDS + 0.5) ?? earlier.at(-1);
  const figures = { live: requests(info) };
  if (recent) {
    figures.rate = tokenRate(recent, info);
    figures.each = timePerToken(recent, info);
    figures.first = timeToFirstToken(earlier[0], info);
    figures.accepted = acceptanceLength(earlier[0], info);
  }
  for (const id of TILES) setText(id, figures[id] ?? NO_FIGURE);
}

function growth(before, now, name) {
  return now.traffic[name] - before.traffic[name];
}

// Over the worker processes that gave both reports.
function workerGrowth(before, now, name) {
  const totals = new Map(workersOf(before).map(worker => [worker.boot_id, worker[name]]));
  const both = workersOf(now).filter(worker => totals.has(worker.boot_id));
  return both.reduce((sum, worker) => sum + worker[name] - totals.get(worker.boot_id), 0);
}

// A worker's `traffic` leaves out what balancers send it, so its page reads the engine's counts.
function requests(info) {
  if (isBalancer(info)) return `${count(info.traffic.live_requests)} (${count(info.traffic.waiting)})`;
  return `${count(info.running_requests + info.queued_requests)} (${count(info.queued_requests)})`;
}

function tokenRate(before, now) {
  let tokens = growth(before, now, "tokens");
  if (!isBalancer(now)) tokens = Math.max(tokens, workerGrowth(before, now, "decode_tokens"));
  return (tokens / growth(before, now, "uptime_seconds")).toFixed(1);
}

function timePerToken(before, now) {
  const seconds = growth(before, now, "decoding_seconds");
  const laterTokens = growth(before, now, "tokens") - growth(before, now, "time_to_first_token_count");
  if (laterTokens > 0) return duration(seconds / laterTokens);
  const waited = Math.min(seconds, growth(before, now, "uptime_seconds"));
  return waited >= 1 ? `over ${Math.floor(waited)} s` : null;
}

function timeToFirstToken(before, now) {
  const choices = growth(before, now, "time_to_first_token_count");
  return choices > 0 ? duration(growth(before, now, "time_to_first_token_sum") / choices) : null;
}

function acceptanceLength(before, now) {
  const steps = workerGrowth(before, now, "decode_steps");
  return steps > 0 ? (workerGrowth(before, now, "decode_tokens") / steps).toFixed(2) : null;
}
