"""The report that `doctor` and `check_device` give."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from midstride.devices.conformance import Check
from midstride.runtime.json_types import Parsed

# The events for which the report says what stops the hardware.
AGENT_LATE = "agent late or dead"
HALTED = "limit tripped, or run ended"
PROCESSES_KILLED = "driver and world killed"
HOST_LOST = "host killed, or cable pulled"


@dataclass
class Checkup:
    checks: list[Check] = field(default_factory=list)
    figures: Parsed = field(default_factory=dict)
    """What was measured, as JSON values."""

    @property
    def ok(self) -> bool:
        return not any(check.fix for check in self.checks)

    def as_json(self) -> Parsed:
        return {"ok": self.ok, **self.figures, "checks": [asdict(check) for check in self.checks]}

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.checks)
        lines = []
        for check in self.checks:
            lines.append(f"{_verdict(check):8}{check.name:{width}}  {check.found}")
            if check.fix:
                lines.append(" " * (width + 10) + check.fix)
        return "\n".join(lines)

    def add(self, name: str, found: str, fix: str = "") -> None:
        """With a `fix`, it is a problem."""
        self.checks.append(Check(name, found, fix))

    def warn(self, name: str, found: str) -> None:
        self.checks.append(Check(name, found, warning=True))

    def add_stop_guarantees(self, stops: list[Check]) -> None:
        self.figures["stop_guarantees"] = {stop.name: stop.found for stop in stops}
        self.checks += stops

    def warn_of_unchecked_limits(self, names: Sequence[str]) -> None:
        if names:
            self.warn("limits", f"the device declares no range for {', '.join(names)}, so check each limit's unit")


def _verdict(check: Check) -> str:
    if check.fix:
        return "PROBLEM"
    return "warning" if check.warning else "ok"
