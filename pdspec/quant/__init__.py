"""Weight formats: how a checkpoint stores a projection. Each is one file, which registers itself."""
