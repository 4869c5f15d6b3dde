"""An LLM serving cluster with split prefill and decode, and speculation on both."""

__version__ = "0.1.0"
