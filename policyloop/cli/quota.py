"""`policyloop quota`."""

import click

from policyloop.cli.common import echo, echo_json, output_format
from policyloop.cli.dlq_options import limit_option, most_rows, table, with_store
from policyloop.policy.quotas import duration_text, number_text
from policyloop.store import Store, quotas


@click.command("quota")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--key", "keys", multiple=True, metavar="VALUE", help="Only this key. It can be repeated.")
@limit_option
@output_format()
@with_store
def command(store: Store, names: tuple[str, ...], keys: tuple[str, ...], limit: int | None, output_format: str) -> None:
    """Show what each key has used of its quotas, the fullest first.

    RESERVED is the part of USED that is held for replies yet to come. CAP and PER are those of the policy that last
    used the key.
    """
    found = quotas.used(store.database, [name.removeprefix("quotas.") for name in names], keys)
    limit = most_rows(limit, output_format)
    if output_format == "json":
        echo_json([each._asdict() for each in found[:limit]])
    elif found:
        table(["quota", "key", "limit", "used", "reserved", "cap", "per"], map(_row, found[:limit]))
        if limit and len(found) > limit:
            echo(f"The fullest {limit} of {len(found):,} are shown; --limit 0 shows all.", err=True, dim=True)
    else:
        echo(f"No {'such ' if names or keys else ''}quota has been used within its window, in {store.database.name}.")


def _row(used: quotas.Used) -> list[str]:
    amounts = map(number_text, (used.used, used.reserved, used.cap))
    return [used.quota, used.key, used.limit, *amounts, duration_text(used.per_seconds)]
