from tests.support.chaos import BODIES, FAULTS, Chaos, outputs_of
from tests.support.cluster import PLAIN, colocated, fixed_tree


def test_every_client_gets_the_undisturbed_response_and_no_page_stays_held(tiny, tiny_draft):
    with colocated(tiny, PLAIN) as plain:
        cases = list(zip(BODIES, map(outputs_of, plain.all_at_once(BODIES)), strict=True))
    with Chaos(tiny, fixed_tree(tiny_draft), seed=1) as chaos:
        with chaos.under_load(lambda generator: generator.choice(cases), clients=3, requests=30):
            for fault in FAULTS:
                chaos.inflict(fault)
        assert chaos.balancer.metric("failovers_total") > 0
