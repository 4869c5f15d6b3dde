"""How steps are launched, and what shares a batch, must not change an answer."""

from checks import engines
from checks.acceptance import expect_acceptance, expect_same_acceptance
from checks.engines import EAGER, NO_OVERLAP, PLAIN, eagle3
from checks.judge import Judge
from checks.model import made_up
from checks.responses import Answer, generate, random_request, uneven_requests, with_options
from checks.run import Run
from pdspec.core.request import Sampling


def check_graphs(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    # Between the captured sizes, on them, and past the largest. Every other batch asks for logprobs.
    sizes = (5, 1, 3) if run.rehearsal else (40, 32, 17, 5, 2, 1, 3, 16, 33, 1)
    captured = "--cuda-graph-bs 1 4" if run.rehearsal else ""
    batches = [uneven_requests(model, size, seed, logprobs=5 if seed % 2 else -1) for seed, size in enumerate(sizes)]

    def answers_with(flags: str) -> tuple[list[Answer], int]:
        config = engines.small_config(run, model, f"{PLAIN} {NO_OVERLAP} {flags}")
        loaded = engines.load(run, config, engines.graph_kernels(run, config))
        before = loaded.runner.graphs.replays
        with engines.start(run, config, loaded) as engine:
            answers = [answer for batch in batches for answer in generate(engine, batch)]
        return answers, loaded.runner.graphs.replays - before

    eager, replays = answers_with(EAGER)
    run.expect(replays == 0, f"eager: {replays} steps were replayed")
    judge.check("eager", eager)

    replayed, replays = answers_with(captured)
    least = len(batches) * model.sizes.answer // 4
    run.expect(replays >= least, f"graphs: {replays} steps were replayed, and at least {least} must be")
    judge.check("graphs", replayed)
    equal = sum(ours.tokens == theirs.tokens for ours, theirs in zip(eager, replayed, strict=True))
    run.figure("answers that are equal with and without graphs", 100 * equal / len(eager), "%")


def check_overlap(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    # A request that stops has a step in flight already, whose tokens must be dropped.
    stops = tuple(range(0, model.config.vocab_size, 28))
    requests = [
        *uneven_requests(model, 32, seed=0),
        *uneven_requests(model, 8, seed=1, stop_token_ids=stops),
        *uneven_requests(model, 8, seed=2, temperature=0.7, logprobs=2),
    ]
    off = engines.serve(run, model, f"{eagle3(model.head)} {NO_OVERLAP}", requests)
    judge.check("overlap off", off)
    on = engines.serve(run, model, eagle3(model.head), requests)
    judge.check("overlap on", on)
    expect_acceptance(run, "overlap on", on)
    expect_same_acceptance(run, "overlap on and off", on, off)

    # Short prompts are all admitted, and their answers then outgrow the pool.
    length = 5 * model.sizes.answer
    growing = [random_request(model.config.vocab_size, 12, seed, Sampling(length, logprobs=2)) for seed in range(12)]
    tight = f"--context-length {2 * length} --max-total-tokens {4 * length}"
    with engines.start(run, engines.small_config(run, model, f"{eagle3(model.head)} {tight}")) as engine:
        answers = generate(engine, growing)
        preemptions = engine.stats.preemptions
    judge.check("a full pool", answers)
    run.expect(preemptions > 0, f"a full pool: {preemptions} requests were pre-empted, and some must be")


def check_long(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    longest = model.sizes.long_prompt
    sampling = Sampling(model.sizes.answer, logprobs=5)
    long = [random_request(model.config.vocab_size, n, n, sampling) for n in (longest, longest // 4 + 1)]
    # They outlast the long prompts' chunks, so that the two kinds decode side by side.
    short = [with_options(r, max_new_tokens=2 * model.sizes.answer) for r in uneven_requests(model, 30, 0, logprobs=5)]
    room = f"--context-length {longest + 256} --max-total-tokens {4 * longest} --chunked-prefill-size {longest // 4}"

    def check_with(name: str, drafter: str) -> None:
        with engines.start(run, engines.small_config(run, model, f"{drafter} {room}")) as engine:
            answers = generate(engine, [*short, *long])
            alone = generate(engine, long[:1])  # from the prefix cache, and with the whole device to itself
        judge.check(f"{name}, {longest} tokens of context", [*answers[len(short) :], *alone])
        judge.check(f"{name}, its short neighbours", answers[: len(short)])

    check_with("plain", PLAIN)
    check_with("EAGLE-3", eagle3(model.head))
