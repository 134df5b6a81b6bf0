"""What outlives a process: journals, write claims, letters, and the delivery of letters to their targets."""

from policyloop.store.errors import AlreadyResumed, ChatBusy, LeaseLost, NoSuchLetter, StoreError
from policyloop.store.lease import Lease
from policyloop.store.letter import PROCESS_DIED, VERSION, Letter, check, new_letter_id
from policyloop.store.store import Store
from policyloop.store.targets import check_target, deliver_now

__all__ = [
    "PROCESS_DIED",
    "VERSION",
    "AlreadyResumed",
    "ChatBusy",
    "Lease",
    "LeaseLost",
    "Letter",
    "NoSuchLetter",
    "Store",
    "StoreError",
    "check",
    "check_target",
    "deliver_now",
    "new_letter_id",
]
