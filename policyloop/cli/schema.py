"""`policyloop schema`."""

import click

from policyloop.cli.common import echo_json
from policyloop.policy.shape import POLICY_FILE


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of a policy file, for editors."""
    dialect = "https://json-schema.org/draft/2020-12/schema"
    echo_json({"$schema": dialect, **POLICY_FILE.json_schema})
