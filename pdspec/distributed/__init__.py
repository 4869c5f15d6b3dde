"""Tensor parallelism, which stays below the scheduler: rank 0 is the engine, and the others repeat its plans."""
