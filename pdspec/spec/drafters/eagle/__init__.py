"""EAGLE-1, 2 and 3."""

from pdspec.spec.drafters.eagle.drafter import EagleDraft

__all__ = ["EagleDraft"]
