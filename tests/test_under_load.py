"""The load benchmark in small: whatever the timing, no run and no letter is lost."""

import asyncio
from dataclasses import replace

from tests.benchmarks.load import TRIPPING_EVERY, Load, is_sound

RUNS = 200


def test_concurrent_runs_lose_nothing_among_failing_and_hung_tools(tmp_path):
    with Load(tmp_path, latency=0.01, timeout=0.3, hung=0.03) as load:
        outcomes = asyncio.run(load.together(load.ours, RUNS))
        assert [outcome for number, outcome in enumerate(outcomes) if not is_sound(number, outcome)] == []
        assert load.lost_letters(outcomes) == 0
    assert load.most_running == RUNS and load.attempts["failed"] and load.attempts["hung"]
    assert len({each.dead_letter_id for each in outcomes} - {None}) == RUNS // TRIPPING_EVERY


def test_a_loss_would_be_seen(tmp_path):
    with Load(tmp_path, latency=0, timeout=5, hung=0) as load:
        tripped, completed = asyncio.run(load.together(load.ours, 2))
        assert load.lost_letters([replace(tripped, dead_letter_id="dl_other")], patience=0) == 1
        assert load.lost_letters([replace(tripped, messages=tripped.messages[:1])], patience=0) == 1
    assert not is_sound(1, replace(completed, messages=completed.messages[:2]))
    assert not is_sound(2, completed)
    assert not is_sound(1, RuntimeError())
