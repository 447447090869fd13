"""Takes the torque off a halted servo that stays too hot, since holding a load keeps heating it."""

from collections.abc import Callable, Mapping, Sequence

from midstride.runtime.durations import SECOND, Nanos

WARNING_NS: Nanos = 5 * SECOND
"""The time that the user gets to support the arm."""


class HeatCutoff:
    """Warns, waits, and switches off those servos that are still hot. The others keep holding.

    `switch_off` takes servo ids, and returns those that did not confirm.
    """

    def __init__(self, names: Mapping[int, str], switch_off: Callable[[Sequence[int]], list[int]]) -> None:
        self._names = names
        self._switch_off = switch_off
        self._deadlines: dict[int, Nanos] = {}
        self._unconfirmed: list[int] = []

    @property
    def warned(self) -> list[int]:
        """The servos that the user expects to lose torque."""
        return list(self._deadlines)

    def cancel(self) -> None:
        self._deadlines = {}
        self._unconfirmed = []

    def update(self, now: Nanos, hot: Mapping[int, float]) -> str | None:
        """`hot` has the temperature, in °C, of each powered servo above its limit. Returns a notice for the user."""
        notices = []
        new = [servo for servo in hot if servo not in self._deadlines]
        if new:
            self._deadlines |= dict.fromkeys(new, now + WARNING_NS)
            notices.append(
                f"Too hot: {self._list(new)}, at up to {max(hot[servo] for servo in new):g} °C. Support the arm now: "
                f"a servo that is still too hot in {WARNING_NS // SECOND} s loses torque."
            )
        due = [servo for servo, deadline in self._deadlines.items() if now >= deadline]
        spared = [servo for servo in due if servo not in hot]
        if spared:
            notices.append(f"No longer both hot and powered, so left alone: {self._list(spared)}.")
        unconfirmed = self._switch_off([servo for servo in due if servo in hot])
        off = [servo for servo in due if servo in hot and servo not in unconfirmed]
        if off:
            notices.append(f"Torque is off at {self._list(off)}. Let the arm cool before arming it again.")
        if unconfirmed and unconfirmed != self._unconfirmed:
            notices.append(f"Torque could not be switched off at {self._list(unconfirmed)}. Cut the power.")
        self._unconfirmed = unconfirmed
        for servo in spared + off:
            del self._deadlines[servo]
        return " ".join(notices) or None

    def _list(self, servos: Sequence[int]) -> str:
        return ", ".join(self._names[servo] for servo in servos)
