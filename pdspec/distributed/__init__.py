"""Tensor parallelism: collectives, and the channel over which rank 0 has the others repeat its steps."""
