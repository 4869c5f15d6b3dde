"""Draft models. Each is one file or package, which registers itself."""
