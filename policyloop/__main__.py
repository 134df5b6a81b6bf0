"""The command's entry point. `hook` runs for every tool call, so it is reached without importing the other commands."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(50_000)  # importing makes many objects and no garbage
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - slow to import
    os.environ.setdefault("POLICYLOOP_CACHE_DIR", f"{caches}/policyloop")
    if sys.argv[1:2] == ["hook"]:
        from policyloop.integrations.claude_code.command import run

        sys.exit(run(sys.argv[2:]))
    from policyloop import cli

    cli.main(prog_name="policyloop")


if __name__ == "__main__":
    main()
