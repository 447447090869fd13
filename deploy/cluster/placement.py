"""Which of a cluster's hosts each worker may have. It makes no call to Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from midstride.runtime.errors import BadInput


@dataclass(frozen=True)
class ClusterHost:
    """One of Ray's nodes."""

    id: str
    ip: str
    port: int = 0
    """Its raylet's."""
    labels: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)
    free: Mapping[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        labels = [f"{key}={value}" for key, value in self.labels.items() if not key.startswith("ray.io/")]
        named = [name for name in self.resources if not name.startswith("node:") and "memory" not in name]
        amounts = [f"{self.free.get(name, 0):g} of {self.resources[name]:g} {name} free" for name in sorted(named)]
        return f"{self.ip} ({', '.join([*(labels or ['no labels']), *amounts])})"


@dataclass(frozen=True)
class Needs:
    labels: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)
    plugged_in: bool = False
    """Its device is on the driver's host, so no other will do."""

    @property
    def roams(self) -> bool:
        return bool(self.labels or self.resources) and not self.plugged_in

    def lacking(self, host: ClusterHost, taken: Mapping[str, float] | None = None) -> list[str]:
        labels = [f"the label {key}={value}" for key, value in self.labels.items() if host.labels.get(key) != value]
        return labels + [
            f"{amount:g} {name} free"
            for name, amount in self.resources.items()
            if host.free.get(name, 0) - (taken or {}).get(name, 0) < amount - 1e-6
        ]

    def __str__(self) -> str:
        return " and ".join(self.lacking(ClusterHost("", "")))


def assign(needs: Mapping[str, Needs], hosts: Sequence[ClusterHost], home: ClusterHost) -> dict[str, ClusterHost]:
    """A host for each worker: the driver's, `home`, unless it roams. Raises BadInput, saying what is missing.

    Workers fill the first host that suits them, since links within a host are the quickest.
    """
    options = {
        worker: [host for host in (hosts if wants.roams else [home]) if not wants.lacking(host)]
        for worker, wants in needs.items()
    }
    taken: dict[str, Counter[str]] = {host.id: Counter() for host in (*hosts, home)}
    chosen: dict[str, ClusterHost] = {}
    for worker in sorted(needs, key=lambda worker: (len(options[worker]), -sum(needs[worker].resources.values()))):
        wants = needs[worker]
        host = next((host for host in options[worker] if not wants.lacking(host, taken[host.id])), None)
        if host is None and wants.plugged_in:
            raise BadInput(
                f"run.hosts.{worker} needs {wants}, but the device is plugged in here, on {home}. "
                f"Start the run on the robot's host, or remove run.hosts.{worker}."
            )
        if host is None:
            rivals = [other for other in chosen if chosen[other] in options[worker] and needs[other].resources]
            beside = f" beside what goes to the {' and '.join(rivals)}" * bool(rivals)
            more = f", and {len(hosts) - 8} more" * (len(hosts) > 8)
            raise BadInput(
                f"run.hosts.{worker} needs a host with {wants}{beside}, and the cluster has none. "
                f"It has {', '.join(map(str, hosts[:8]))}{more}. Add one with `midstride join`, or change the key."
            )
        chosen[worker] = host
        taken[host.id].update(wants.resources)
    return chosen
