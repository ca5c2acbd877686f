"""Users' pickles of a role's `phase` name this module."""

from secagg.protocol.phases import Phase

__all__ = ["Phase"]
