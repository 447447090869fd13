"""Chooses a host of the cluster for each worker. It makes no call to Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from midstride.runtime.errors import BadInput

_MOST_HOSTS_LISTED = 8


@dataclass(frozen=True)
class ClusterHost:
    """A host of the cluster, which Ray calls a node."""

    id: str
    ip: str
    port: int = 0
    """The port of its raylet."""
    labels: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)
    free: Mapping[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        labels = [f"{key}={value}" for key, value in self.labels.items() if not key.startswith("ray.io/")]
        named = [name for name in self.resources if not name.startswith("node:") and "memory" not in name]
        amounts = [f"{self.free.get(name, 0):g} of {self.resources[name]:g} {name} free" for name in sorted(named)]
        return f"{self.ip} ({', '.join([*(labels or ['no labels']), *amounts])})"


_BARE_HOST = ClusterHost("", "")


@dataclass(frozen=True)
class Needs:
    """What a worker asks of its host."""

    labels: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)
    plugged_in: bool = False
    """Its device is on the driver's host, so no other will do."""

    @property
    def empty(self) -> bool:
        return not self.lacking(_BARE_HOST)

    @property
    def roams(self) -> bool:
        """Whether the worker may run away from the driver's host."""
        return bool(self.labels or self.resources) and not self.plugged_in

    def lacking(self, host: ClusterHost, taken: Mapping[str, float] | None = None) -> list[str]:
        """Each need that the host cannot meet, in words, once the `taken` resources are spoken for."""
        labels = [f"the label {key}={value}" for key, value in self.labels.items() if host.labels.get(key) != value]
        return labels + [
            f"{amount:g} {name} free"
            for name, amount in self.resources.items()
            if host.free.get(name, 0) - (taken or {}).get(name, 0) < amount - 1e-6
        ]

    def __str__(self) -> str:
        return " and ".join(self.lacking(_BARE_HOST))


def assign(
    needs: Mapping[str, Needs], hosts: Sequence[ClusterHost], driver_host: ClusterHost
) -> dict[str, ClusterHost]:
    """A host for each worker, which is the driver's unless it roams. Raises BadInput, saying what is missing.

    The workers with the fewest suitable hosts choose first. Each takes the first that has room, so that workers gather
    on few hosts, within which links are quickest.
    """
    suitable = {
        worker: [host for host in (hosts if wants.roams else [driver_host]) if not wants.lacking(host)]
        for worker, wants in needs.items()
    }
    taken: dict[str, Counter[str]] = {host.id: Counter() for host in (*hosts, driver_host)}
    chosen: dict[str, ClusterHost] = {}
    for worker in sorted(needs, key=lambda worker: (len(suitable[worker]), -sum(needs[worker].resources.values()))):
        wants = needs[worker]
        host = next((host for host in suitable[worker] if not wants.lacking(host, taken[host.id])), None)
        if host is None and wants.plugged_in:
            raise BadInput(
                f"run.hosts.{worker} needs {wants}, but the device is plugged in here, on {driver_host}. "
                f"Start the run on the robot's host, or remove run.hosts.{worker}."
            )
        if host is None:
            rivals = [other for other in chosen if chosen[other] in suitable[worker] and needs[other].resources]
            raise BadInput(_no_host_message(worker, wants, rivals, hosts))
        chosen[worker] = host
        taken[host.id].update(wants.resources)
    return chosen


def _no_host_message(worker: str, wants: Needs, rivals: list[str], hosts: Sequence[ClusterHost]) -> str:
    beside = f" beside what goes to the {' and '.join(rivals)}" if rivals else ""
    listed = ", ".join(map(str, hosts[:_MOST_HOSTS_LISTED]))
    if len(hosts) > _MOST_HOSTS_LISTED:
        listed += f", and {len(hosts) - _MOST_HOSTS_LISTED} more"
    return (
        f"run.hosts.{worker} needs a host with {wants}{beside}, and the cluster has none. "
        f"It has {listed}. Add one with `midstride join`, or change the key."
    )
