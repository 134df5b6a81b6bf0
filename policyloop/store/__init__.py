"""Dead letters: their format, the store that keeps them, and delivery to their targets."""

from policyloop.store.errors import AlreadyResumed, LeaseLost, NoSuchLetter, StoreError
from policyloop.store.hold import Hold
from policyloop.store.letter import PROCESS_DIED, VERSION, Letter, check, new_id
from policyloop.store.store import Store
from policyloop.store.targets import check_target, deliver_now

__all__ = [
    "PROCESS_DIED",
    "VERSION",
    "AlreadyResumed",
    "Hold",
    "LeaseLost",
    "Letter",
    "NoSuchLetter",
    "Store",
    "StoreError",
    "check",
    "check_target",
    "deliver_now",
    "new_id",
]
