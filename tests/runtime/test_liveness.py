"""How long a worker may be silent, in and out of a slow call."""

from midstride.runtime.durations import SECOND
from midstride.runtime.messages import SlowCall
from midstride.runtime.node import NodeSpec, Plan
from midstride.runtime.supervision.liveness import Life, Liveness


class Host:
    def __init__(self):
        self.interrupted = []
        self.interrupt = self.interrupted.append

    def starved_ns(self, worker):
        return 0


def resetting_world():
    host = Host()
    liveness = Liveness(Plan({"world": NodeSpec("world", (), (), None, SECOND)}, (0,)), host, print)
    liveness.lives["world"] = Life(0)
    liveness.hear("world", 0)
    liveness.hear_of_call(SlowCall("reset", 120 * SECOND, True, "world"), 0)
    return liveness, host, lambda seconds: liveness.silence("world", round(seconds * SECOND), run_ending=False)


def test_a_slow_call_has_its_own_limit_and_only_while_it_lasts():
    liveness, _, silence_at = resetting_world()
    assert silence_at(119) is None
    assert silence_at(121) == "made no progress for 120s in its reset"
    liveness.hear_of_call(SlowCall("", 0, worker="world"), 60 * SECOND)
    assert silence_at(60.9) is None
    assert silence_at(61.1) == "made no progress for 1s"


def test_a_hurried_call_is_interrupted_once_and_then_has_two_seconds():
    liveness, host, silence_at = resetting_world()
    for seconds in (0, 10, 11):
        liveness.hurry("world", seconds * SECOND)
    assert host.interrupted == ["world"]
    assert silence_at(11.9) is None
    assert silence_at(12.1)
