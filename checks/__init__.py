"""`make check-cuda`: the real engine on a GPU, or its rehearsal on CPU. See docs/check-cuda.md."""
