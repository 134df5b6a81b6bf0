"""Policy texts for the loader's and lint's tests."""

EVERY_KEY = r"""
version = 1
name = "support"
extends = ["builtin:default"]
disable = ["repeated-success-hint"]
params = { max_repeated_failures = 2 }
context = { tier = "free", tenant = { type = "string" } }
model = { retry = ["transient"], cache = false }
recovery = { checkpoints = true, lease = "10s" }
mcp = { trust_annotations = true, idle_reset = "1m" }
redact.patterns = ['acct-\d+']
prices.my-model = { input_mtok = 3, output_mtok = 15 }
effects.write.retry = ["locked"]
dlq.ops.url = "${OPS_URL}"

[budget]
max_turns = 12
max_cost_usd = 0.50
max_duration = "1m30s"
on_exhausted = "trip"
dlq = "ops"

[retry.locked]
when = 'error.code in ["40001", "40P01"]'
initial_backoff = "50ms"

[tools."lookup_*"]
effect = "read"
timeout = "5s"
retry = ["transient", "locked"]
max_calls = 10
strict = true
failed_when = 'has(result.json.error)'
idempotency_key = 'call.id'
fingerprint = { ignore = ["meta.trace"] }
breaker = { failures = 5, cooldown = "30s", key = 'context.tenant' }

[hints]
legacy-id = '''
{{ call.input.record_id }} is a legacy id.
Größe 日本.'''

[[rules]]
id = "legacy-id"
on = "tool_error"
tools = ["lookup_order"]
when = 'error.field == "record_id"'
action = "feedback"
hint = "legacy-id"
"""


def rule(id, on="tool_call", action="trip", when=None):
    return f'[[rules]]\nid = "{id}"\non = "{on}"\naction = "{action}"\n' + (f"when = '{when}'\n" if when else "")
