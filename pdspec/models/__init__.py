"""Model families. Each is one file, which registers itself. docs/architecture.md shows how to add one."""
