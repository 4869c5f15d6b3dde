"""How steps are launched, and what shares a batch, must not change a response."""

from checks import engines
from checks.acceptance import expect_acceptance, expect_same_acceptance
from checks.engines import EAGER, NO_OVERLAP, PLAIN, eagle3
from checks.judge import Judge
from checks.model import made_up
from checks.responses import Response, generate, random_request, uneven_requests, with_options
from checks.run import Run
from pdspec.core.request import Sampling


def check_graphs(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    # Between the captured sizes, on them, and past the largest.
    sizes: tuple[int, ...] = (40, 32, 17, 5, 2, 1, 3, 16, 33, 1)
    captured = ""
    if run.rehearsal:
        sizes = (5, 1, 3)
        captured = "--cuda-graph-bs 1 4"
    batches = []
    for seed, size in enumerate(sizes):
        logprobs = 5 if seed % 2 else -1
        batches.append(uneven_requests(model, size, seed, logprobs=logprobs))

    def responses_with(flags: str) -> tuple[list[Response], int]:
        config = engines.small_config(run, model, f"{PLAIN} {NO_OVERLAP} {flags}")
        loaded = engines.load(run, config, engines.graph_kernels(run, config))
        before = loaded.runner.graphs.replays
        with engines.start(run, config, loaded) as engine:
            responses = [response for batch in batches for response in generate(engine, batch)]
        return responses, loaded.runner.graphs.replays - before

    eager, replays = responses_with(EAGER)
    run.expect(replays == 0, f"eager: {replays} steps were replayed")
    judge.check("eager", eager)

    replayed, replays = responses_with(captured)
    least = len(batches) * model.sizes.output // 4
    claim = f"graphs: {replays} steps were replayed, and at least {least} must be"
    run.expect(replays >= least, claim)
    judge.check("graphs", replayed)
    equal = sum(ours.tokens == theirs.tokens for ours, theirs in zip(eager, replayed, strict=True))
    run.figure("responses that are equal with and without graphs", 100 * equal / len(eager), "%")


def check_overlap(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    # A request that stops has a step pending already, whose tokens must be dropped.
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

    # Short prompts are all admitted, and their responses then outgrow the pool.
    length = 5 * model.sizes.output
    sampling = Sampling(length, logprobs=2)
    growing = [random_request(model.config.vocab_size, 12, seed, sampling) for seed in range(12)]
    tight = f"--context-length {2 * length} --max-total-tokens {4 * length}"
    config = engines.small_config(run, model, f"{eagle3(model.head)} {tight}")
    with engines.start(run, config) as engine:
        responses = generate(engine, growing)
        preemptions = engine.stats.preemptions
    judge.check("a full pool", responses)
    claim = f"a full pool: {preemptions} requests were pre-empted, and some must be"
    run.expect(preemptions > 0, claim)


def check_long(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    longest = model.sizes.long_prompt
    sampling = Sampling(model.sizes.output, logprobs=5)
    lengths = (longest, longest // 4 + 1)
    long = [random_request(model.config.vocab_size, n, n, sampling) for n in lengths]
    # They outlast the long prompts' chunks, so that the two kinds decode side by side.
    short = [
        with_options(request, max_new_tokens=2 * model.sizes.output)
        for request in uneven_requests(model, 30, 0, logprobs=5)
    ]
    room = f"--context-length {longest + 256} --max-total-tokens {4 * longest}"
    room += f" --chunked-prefill-size {longest // 4}"

    def check_with(name: str, drafter: str) -> None:
        with engines.start(run, engines.small_config(run, model, f"{drafter} {room}")) as engine:
            responses = generate(engine, [*short, *long])
            # From the prefix cache, and with the device to itself.
            alone = generate(engine, long[:1])
        judge.check(f"{name}, {longest} tokens of context", [*responses[len(short) :], *alone])
        judge.check(f"{name}, its short neighbours", responses[: len(short)])

    check_with("plain", PLAIN)
    check_with("EAGLE-3", eagle3(model.head))
