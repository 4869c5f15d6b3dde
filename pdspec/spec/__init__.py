"""Speculation: the drafters, and the policy that decides how much each one drafts.

- policy.py answers the scheduler: how many draft tokens each request verifies, and who drafts next.
- budget.py makes those choices for it, by weighing expected tokens against cost.py's step times.
  cost_shapes.py lists the batches to time, and acceptance_samples.py says what each depth yields.
- proposer.py chooses each request's tree: the draft model's (model_trees.py), n-grams (ngram.py),
  their fusion (fusion.py), or what a grammar forces.
- host_budget.py decides whether drafting on the host is worth its time, or the loss of overlap.
- record.py corrects each drafter's acceptance probabilities, and monitor.py warns of a collapse.

The draft models run on the device: drafter.py is their interface, and drafters/ has one file or folder for each.
They share head_drafter.py (a pass for each depth) or block/ (one pass), and all grow trees with tree_search.py.
"""
