"""TOML to an immutable, compiled `Policy`, with the source position of every mistake."""

from policyloop.policy.expressions import Template
from policyloop.policy.findings import Finding, PolicyError
from policyloop.policy.loader import load, loads
from policyloop.policy.model import Breaker, Budget, Fingerprint, Policy, Quota, RetryClass, Rule, ToolPolicy, Writes
from policyloop.policy.watcher import Watcher

__all__ = [
    "Breaker",
    "Budget",
    "Finding",
    "Fingerprint",
    "Policy",
    "PolicyError",
    "Quota",
    "RetryClass",
    "Rule",
    "Template",
    "ToolPolicy",
    "Watcher",
    "Writes",
    "load",
    "loads",
]
