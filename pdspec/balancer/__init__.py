"""The registry of workers, placement, and the life of a request."""
