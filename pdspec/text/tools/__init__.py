"""Tool calls: how models write them, and the grammars that make one certain or exact."""
