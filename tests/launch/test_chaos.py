from tests.support.chaos import BODIES, FAULTS, Chaos, outputs_of
from tests.support.cluster import PLAIN, colocated, fixed_tree


def test_every_client_gets_the_undisturbed_response_and_no_page_stays_held(tiny, tiny_draft):
    with colocated(tiny, PLAIN) as plain:
        expected = [outputs_of(response) for response in plain.all_at_once(BODIES)]
    with Chaos(tiny, fixed_tree(tiny_draft), seed=1) as chaos:
        chaos.run(expected, FAULTS, requests=30, clients=3)
        assert chaos.balancer.metric("failovers_total") > 0
