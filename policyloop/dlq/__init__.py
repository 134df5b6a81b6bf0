"""Dead letters: their format, the store that keeps them, and delivery to their targets."""

from policyloop.dlq.errors import AlreadyResumed, LeaseLost, NoSuchLetter, StoreError
from policyloop.dlq.hold import Hold
from policyloop.dlq.letter import PROCESS_DIED, VERSION, Letter, check, new_id
from policyloop.dlq.store import Store
from policyloop.dlq.targets import check_target, deliver_now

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
