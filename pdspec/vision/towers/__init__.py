"""One file for each kind of tower. They import transformers only when they are built, as that takes seconds."""
