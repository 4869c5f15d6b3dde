"""Each operation of a step, three ways: as a PyTorch reference, in C++ and in Triton."""
