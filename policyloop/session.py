"""What the tooling and the integrations see of the core: a session, its events, and the values that it gives back."""

from policyloop.core import events
from policyloop.core.accounts import Share
from policyloop.core.breaker import Breakers
from policyloop.core.call import INTERRUPTED, MAY_HAVE_LANDED, NEVER_BEGAN, Call, interrupted
from policyloop.core.decision import ENDINGS, Decision, PendingCall, Status, Stop
from policyloop.core.results import WITHHELD
from policyloop.core.server_calls import unenforceable
from policyloop.core.setup import Bindings, Setup, Signature, Trace
from policyloop.core.state import State
from policyloop.core.transcript import acceptable, calls_in_doubt, says_unknown
from policyloop.core.usage import Charge, Price
from policyloop.loop.session import Session, new_state

__all__ = [
    "ENDINGS",
    "INTERRUPTED",
    "MAY_HAVE_LANDED",
    "NEVER_BEGAN",
    "WITHHELD",
    "Bindings",
    "Breakers",
    "Call",
    "Charge",
    "Decision",
    "PendingCall",
    "Price",
    "Session",
    "Setup",
    "Share",
    "Signature",
    "State",
    "Status",
    "Stop",
    "Trace",
    "acceptable",
    "calls_in_doubt",
    "events",
    "interrupted",
    "new_state",
    "says_unknown",
    "unenforceable",
]
