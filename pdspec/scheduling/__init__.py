"""Pages, the prefix cache, the next step and the speculation budget. No tensors."""
