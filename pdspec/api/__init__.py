"""The HTTP API. Each dialect has a package, and imports no other; what they share is at this level."""
