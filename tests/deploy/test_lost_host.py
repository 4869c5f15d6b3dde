"""A host that vanishes takes its full time to be noticed, so this is not among the quick tests."""

from tests.support.client import generate_body, random_prompt
from tests.support.cluster import colocated, fixed_tree
from tests.support.hosts import hosts


def test_four_ranks_on_two_hosts_serve_and_all_stop_when_one_host_is_cut_off(tiny, tiny_draft):
    flags = f"{fixed_tree(tiny_draft)} --dtype float32 --speculative-algorithm STANDALONE"
    bodies = [generate_body(random_prompt(40)), generate_body("Hello", regex="[a-f]{9} or [a-f]{9}", ignore_eos=False)]
    with colocated(tiny, flags) as server:
        expected = [response["output_ids"] for response in server.all_at_once(bodies)]

    with hosts(2) as (first, second):
        line = f"pdspec serve --model {tiny} {flags} --max-total-tokens 2048 --host 0.0.0.0"
        line += f" --tp-size 4 --nnodes 2 --dist-init-addr {first.address}:5000"
        with first.start(line) as node_0, second.start(f"{line} --node-rank 1") as node_1:
            assert [response["output_ids"] for response in node_0.wait_ready().all_at_once(bodies)] == expected
            assert "With no --cluster-token" in node_0.log()
            node_1.wait_ready()
            stream = node_0.stream("/generate", generate_body("Hello", 400))
            next(stream)
            second.unplug()
            assert node_0.process.wait(60) == node_1.process.wait(60) == 1
            assert f"node 1 ({second.address}) is lost, as it has sent nothing for 10 s" in node_0.log()
            assert f"node 0 ({first.address}) is lost, as it has sent nothing for 10 s" in node_1.log()
