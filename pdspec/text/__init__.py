"""Text to tokens and back: templates, grammars, detokenising, stops, and parsing a chat response."""
