"""The public names for dead letters: read one from a store, or check one that came from elsewhere."""

from policyloop.store import VERSION, AlreadyResumed, Letter, NoSuchLetter, Store, StoreError, check

__all__ = ["VERSION", "AlreadyResumed", "Letter", "NoSuchLetter", "Store", "StoreError", "check"]
