"""A position servo's goal: how commands move it, how far the joint has had time to follow, and where a halt puts it."""

from math import copysign, exp, inf

from midstride.devices.guard.blocked import JointState
from midstride.devices.robots.servos.family import ServoModel
from midstride.devices.robots.servos.joint import Joint
from midstride.runtime.durations import SECOND, Nanos

_LONGEST_STEP_RAD = 0.5
_LAG_DOUBT_S = 0.035
_TRANSIENT_RAD = 0.04
_FRICTION = 0.08  # of full torque: three times what Rhoban measured of an STS3215 on 5 V


def step_limit(joint: Joint, model: ServoModel, period_s: float) -> float:
    """The furthest that a goal may lead the joint. By default that leaves the servo all of its torque."""
    return joint.step or min(1 / model.gain + joint.speed * period_s, _LONGEST_STEP_RAD)


def blocked_limit(joint: Joint, model: ServoModel) -> float:
    """How far the joint may be held back. By default, more than inertia and friction ever do."""
    return inf if joint.grip else joint.blocked or _TRANSIENT_RAD + _FRICTION / model.gain


class Goal:
    """All angles are in radians. The servo slews its reference to the goal, and the joint follows that by `lag_s`.

    Commands count from the last goal, not from the measured position, so that a loaded joint does not sag away.
    """

    def __init__(
        self, joint: Joint, model: ServoModel, period_s: float, lag_s: float, now: Nanos, goal: float, position: float
    ) -> None:
        self._joint = joint
        self._model = model
        self._period_s = period_s
        self._lag_s = lag_s
        self._step = step_limit(joint, model, period_s)
        self._now = now
        self._goal = self._reference = self._followed = self._goal_at_reading = goal
        self._position = position
        self._lead = goal - position
        self._travel = 0.0
        """Between the last two readings."""
        self._goal_steps = (0.0, 0.0)
        """How far the goal moved before each of the last two readings."""
        self._refused = self._refused_lately = 0.0
        """What the step limit has cut from commands: before the last reading, and since."""

    @property
    def destination(self) -> float:
        """Where the joint will come to rest if no command follows the last reading."""
        return self._goal_at_reading - self._lead

    def note_reading(self, now: Nanos, position: float) -> None:
        self._follow(now)
        self._travel = position - self._position
        self._position = position
        self._goal_steps = (self._goal_steps[1], self._goal - self._goal_at_reading)
        self._goal_at_reading = self._goal
        self._lead = self._followed - position
        self._refused += self._refused_lately
        self._refused_lately = 0.0

    def state(self, name: str) -> JointState:
        """At the last reading."""
        return JointState(
            name,
            self._position,
            self._lead,
            doubt=_LAG_DOUBT_S * max(map(abs, self._goal_steps)) / self._period_s,
            asked=self._goal_at_reading + self._refused,
            limit=blocked_limit(self._joint, self._model),
            heaviest=self._model.heaviest_lead,
        )

    def move(self, now: Nanos, speed: float) -> float:
        """The goal one period further at this speed. Both it and the joint keep to the range."""
        assert self._joint.range
        self._follow(now)
        start = self._goal_at_reading
        low, high = self._joint.range
        wanted = _advance(start, speed * self._period_s, low + max(self._lead, 0.0), high + min(self._lead, 0.0))
        self._goal = _advance(start, wanted - start, self._position - self._step, self._position + self._step)
        if self._joint.grip:  # beyond what its speed takes, it leads by no more than its grip
            reach = self._grip_lead + abs(self._travel) * (1 + self._lag_s / self._period_s)
            self._goal = _clip(self._goal, self._position, reach)
        self._refused_lately = wanted - self._goal
        return self._goal

    def holding(self, now: Nanos, strain: float) -> float:
        """The goal that keeps the joint where it is now. It carries the load, and gives up the `strain`."""
        self._follow(now)
        if self._joint.grip:
            return _clip(self._followed, self._position, self._grip_lead)
        if strain:
            return _clip(self._followed - strain, self._position, self._model.heaviest_lead)
        return self._followed

    @property
    def _grip_lead(self) -> float:
        return self._joint.grip / self._model.gain

    def _follow(self, now: Nanos) -> None:
        elapsed_s = (now - self._now) / SECOND
        self._now = now
        remaining = self._goal - self._reference
        slewing_s = min(abs(remaining) / self._joint.speed, elapsed_s)
        for speed, duration_s in (copysign(self._joint.speed, remaining), slewing_s), (0.0, elapsed_s - slewing_s):
            steady = speed * self._lag_s
            behind = steady + (self._reference - self._followed - steady) * exp(-duration_s / self._lag_s)
            self._reference += speed * duration_s
            self._followed = self._reference - behind


def _advance(start: float, change: float, low: float, high: float) -> float:
    """A start that is already outside the bounds may stay, or move toward them."""
    return min(max(start + change, min(low, start)), max(high, start))


def _clip(value: float, centre: float, reach: float) -> float:
    return min(max(value, centre - reach), centre + reach)
