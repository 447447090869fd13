"""Why nothing is being learned, or decisions are late."""

from contextlib import suppress

import pytest

import midstride
from midstride.reports.diagnosis import advise_on_lateness, diagnose

from support.toys import Counter, play


def summaries(changes, target=None):
    def at_the_end(seconds):
        sessions = []
        with suppress(midstride.RunFailed):  # as a run that learned nothing does
            play(changes, target, duration=seconds, watch=sessions.append)
        return sessions[-1]

    early, late = at_the_end(1), at_the_end(12)
    return late.summary(), early.summary(), late.store.episodes, 0.01


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"agent.options.gain": float("nan")}, "actions are NaN"),
        ({"virtual.link": "30ms"}, "commands expire"),
        ({"world.options.every": 10**6}, "no readings"),
        ({"agent.kind": "sac", "agent.warmup": 10**6}, "agent.warmup"),
        ({"world.options.length": 5}, "episodes were alike"),
    ],
)
def test_it_says_why_nothing_is_learned(changes, words):
    assert words in diagnose(*summaries({"world.options.length": 10**6} | changes))


def test_a_healthy_run_gets_no_diagnosis():
    assert diagnose(*summaries({"world.options.length": 10**6})) is None


@pytest.mark.parametrize(
    ("granted", "on_time", "advised"),
    [("nice 0", 0.0, True), ("nice 0", 0.995, False), ("nice 0", None, False), ("real-time priority 40", 0.5, False)],
)
def test_a_late_run_without_priority_is_told_how_to_get_it(granted, on_time, advised):
    summary = {"on_time": on_time, "workers": {"world": {"granted": f"core 1, {granted}"}}}
    assert ("rtprio" in (advise_on_lateness(summary) or "")) == advised


class Flat(Counter):
    def read(self, now):
        return super().read(now)._replace(reward=-1.0)


@pytest.mark.parametrize(("kind", "remarks"), [(f"{__file__}:Flat", 1), ("support.toys:Counter", 0)])
def test_a_reward_that_never_changes_is_remarked_on_once(capsys, kind, remarks):
    play({"world.kind": kind, "world.options.length": 10**6}, duration=4, quiet=False)
    assert capsys.readouterr().out.count("The reward has never changed") == remarks
