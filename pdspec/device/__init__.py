"""The tensors that a step's operations share, and the memory and copies behind them."""
