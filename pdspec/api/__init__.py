"""HTTP dialects and text."""
