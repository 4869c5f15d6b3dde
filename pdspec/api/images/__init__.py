"""The images of a request: their files, and their tokens in its prompt."""
