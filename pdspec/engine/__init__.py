"""The one loop: commands in, events out."""
