"""The properties of `tests/tooling/test_properties.py`, over many more random conversations.

Run it with `python -m tests.benchmarks.conversations [COUNT [FIRST_SEED]]`. It exits with 1 if a seed fails.
"""

import sys
import time
import warnings

from tests.benchmarks.common import scratch_store, table
from tests.tooling import properties

SHARES = {
    properties.replay_equals_the_live_run: 1,
    properties.the_state_is_a_function_of_the_journal: 0.2,
    properties.replay_foretells_another_policy: 0.2,
}


def failures(check, seeds):
    for seed in seeds:
        with scratch_store():
            try:
                check(seed)
            except AssertionError:
                yield seed


def main(count=10_000, first=0):
    warnings.filterwarnings("ignore", ".* cannot honour these settings")
    rows = []
    for check, share in SHARES.items():
        seeds, began = range(first, first + round(count * share)), time.process_time()
        failed = list(failures(check, seeds))
        rows.append([check.__name__, f"{len(seeds):,}", failed or "none", f"{time.process_time() - began:.0f}"])
    table("Random conversations", ["Property", "Seeds", "Those that failed", "CPU, s"], rows)
    sys.exit(any(row[2] != "none" for row in rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
