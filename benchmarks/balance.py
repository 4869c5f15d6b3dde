"""`--auto-balance` against every fixed ratio, with eight simulated H100s that run Llama-3.1-8B.

Time is virtual, so the figures do not depend on the machine. benchmarks/simulated_fleet.py says what is real.
Goodput is the requests a second that meet `pdspec bench`'s default limits, counted in the phase in which they arrive.
The balanced fleet starts at 4:4 and runs the phases on end, so it pays for each transition and its backlog.
Each fixed ratio starts each phase afresh, with no backlog.
"""

import argparse
import itertools
import random
from typing import NamedTuple

from benchmarks.simulated_fleet import Fleet, Request
from pdspec.core.worker import PREFILL

WORKERS = 8
TTFT_LIMIT = 2.0
TPOT_LIMIT = 0.1
TARGET = 0.9
SETTLE_SECONDS = 120
_PATIENCE_SECONDS = 200  # by when any request that meets the limits has ended


class Phase(NamedTuple):
    """Arrivals are a Poisson process. Lengths are uniform, from half of the mean to one and a half times it."""

    name: str
    rate: float
    prompt: int
    answer: int


# Each rate is about 0.85 of what the best ratio can take, by the device's step costs.
PROMPTS = Phase("long prompts", 47, 4000, 128)
ANSWERS = Phase("long answers", 63, 500, 1000)
MIXED = Phase("mixed", 42, 2500, 500)  # its best ratio lies between two, which invites flapping


def arrivals(phase: Phase, start: float, seconds: float, seed: int, load: float) -> list[Request]:
    generator = random.Random(f"{seed} {start}")
    requests = []
    now = start
    while (now := now + generator.expovariate(load * phase.rate)) < start + seconds:
        lengths = [generator.randint(mean // 2, mean * 3 // 2) for mean in (phase.prompt, phase.answer)]
        requests.append(Request(now, *lengths))
    return requests


def is_good(request: Request) -> bool:
    if not request.ended_at or request.first_token_at - request.arrived > TTFT_LIMIT:
        return False
    return request.ended_at - request.first_token_at <= TPOT_LIMIT * (request.answer - 1)


def goodput(requests: list[Request], seconds: float) -> float:
    return sum(map(is_good, requests)) / seconds


def changing(seed: int, seconds: float, load: float, show_moves: bool) -> bool:
    phases = [(phase, index * seconds) for index, phase in enumerate((PROMPTS, ANSWERS, PROMPTS))]
    loads = [arrivals(phase, start, seconds, seed, load) for phase, start in phases]
    fleet = Fleet(WORKERS // 2, WORKERS // 2, auto_balance=True)
    fleet.run(itertools.chain(*loads), _PATIENCE_SECONDS)
    prefill = WORKERS // 2
    passed = True
    for (phase, start), requests in zip(phases, loads, strict=True):
        fixed = {}
        for count in range(1, WORKERS):
            same = arrivals(phase, start, seconds, seed, load)
            Fleet(count, WORKERS - count, auto_balance=False).run(same, _PATIENCE_SECONDS)
            fixed[f"{count}:{WORKERS - count}"] = goodput(same, seconds)
        moves = [move for move in fleet.moves if start <= move[0] < start + seconds]
        prefill += sum(1 if role == PREFILL else -1 for _, role, _ in moves)
        balanced = goodput(requests, seconds)
        share = balanced / max(fixed.values())
        passed &= share >= TARGET
        last = f", the last at {moves[-1][0] - start:.0f} s" if moves else ""
        print(
            f"Seed {seed}, {phase.name}: {balanced:.1f} a second, {share:.3f} x the best; "
            f"{len(moves)} moves to {prefill}:{WORKERS - prefill}{last}. Fixed:",
            ", ".join(f"{ratio} {value:.1f}" for ratio, value in fixed.items()),
            flush=True,
        )
        for began, _, reason in moves if show_moves else ():
            print(f"  {began - start:4.0f} s: {reason}")
    return passed


def steady(seed: int, seconds: float, load: float) -> bool:
    """From the worst ratio, at the usual load, and at ones that no ratio and that several ratios can take."""
    late = 0
    for (phase, prefill), scale in itertools.product(((PROMPTS, 1), (ANSWERS, 7), (MIXED, 1)), (0.6, 1, 1.3)):
        fleet = Fleet(prefill, WORKERS - prefill, auto_balance=True)
        fleet.run(arrivals(phase, 0, seconds, seed, scale * load), patience=0)
        times = [began for began, *_ in fleet.moves]
        late += sum(began > SETTLE_SECONDS for began in times)
        print(f"Seed {seed}, steady {phase.name} x {scale}: moves at", *(f"{each:.0f}" for each in times), flush=True)
    return not late


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["changing", "steady"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=600, help="of each phase (default: %(default)s)")
    parser.add_argument("--load", type=float, default=1.0, help="multiplies every rate")
    parser.add_argument("--show-moves", action="store_true")
    args = parser.parse_args()
    misses = []
    for seed in args.seeds:
        if args.only != "steady" and not changing(seed, args.seconds, args.load, args.show_moves):
            misses.append(f"seed {seed} has a phase under {TARGET} x the best fixed ratio")
        if args.only != "changing" and not steady(seed, args.seconds, args.load):
            misses.append(f"seed {seed} has a move after {SETTLE_SECONDS} s of a steady load")
    if misses:
        raise SystemExit("Missed: " + "; ".join(misses))


if __name__ == "__main__":
    main()
