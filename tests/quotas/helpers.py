"""What the tests of quotas share."""

import itertools
import json

from click.testing import CliRunner

from policyloop.cli import main
from policyloop.testing import call, reply
from tests.support.runs import MODEL, TASK

REQUEST = {"model": MODEL, "max_tokens": 1024, "messages": TASK}
# A token costs a thousandth of a dollar.
PRICES = f'prices."{MODEL}" = {{ input_mtok = 1000, output_mtok = 1000 }}\n'
TENANT = 'context.tenant = "acme"\n'

_orders = itertools.count(1)


def quota(name="q", per="1h", **keys):
    return f"[quotas.{name}]\n" + "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in {"per": per, **keys}.items()
    )


def refund(dollars=1, **more):
    return call("refund", {"order": f"A-{next(_orders)}", "dollars": dollars, **more})


def costing(tokens, *blocks):
    return reply(*(blocks or ["Done."]), usage={"input_tokens": tokens - 10, "output_tokens": 10})


class Bank:
    """`faults` are raised in turn, after the work is done."""

    def __init__(self, *faults):
        self.paid, self.looked, self.faults = [], [], list(faults)
        self.tools = [self.refund, self.lookup]

    def refund(self, order: str, dollars: float):
        self.paid.append(dollars)
        return self._or_fault("refunded")

    def lookup(self, order: str):
        self.looked.append(order)
        return self._or_fault("found")

    def _or_fault(self, result):
        if self.faults and (fault := self.faults.pop(0)):
            raise fault
        return result


def command(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def used(*options, field="used"):
    """What `policyloop quota` shows, fullest first."""
    return [each[field] for each in json.loads(command("quota", *options, "--output-format=json"))]
