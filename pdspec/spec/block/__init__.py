"""What DFlash, DFlash2 and DSpark share: a model that drafts a whole block of tokens in one pass."""
