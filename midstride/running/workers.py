"""Where and how urgently each worker of a plan runs."""

from collections.abc import Sequence
from dataclasses import replace

from midstride.config.usercode.upload import upload_for
from midstride.deploy.cluster.connect import on_cluster, place
from midstride.deploy.cluster.placement import Needs
from midstride.deploy.worker_actor import WorkerConfig
from midstride.running.setup import Setup
from midstride.running.stage_groups import stage_names
from midstride.runtime.durations import nanos
from midstride.runtime.errors import BadInput
from midstride.runtime.node import Plan

_RESTLESS_BELOW_S = 500e-6  # one sleep in a hundred ends over 50 µs late, so at such periods an inline world takes none
_LEAST_HEAVY_S = 200e-6


def needs_of(setup: Setup) -> dict[str, Needs]:
    """What workers need of their hosts. Hardware was found by the driver, so its worker stays with the driver."""
    run = setup.experiment.run
    return {
        worker: Needs(host.labels, host.resources, setup.problem.hardware and worker == run.worker_of("world"))
        for worker, host in (run.hosts or {}).items()
        if (host.labels or host.resources) and run.clock == "wall"
    }


def check_hosts(setup: Setup, workers: Sequence[str], started: Sequence[str]) -> None:
    """Refuse, before anything starts, what cannot be placed. An evaluation has not `started` all `workers`."""
    for worker in setup.experiment.run.hosts or ():
        if worker not in workers:
            raise BadInput(f"run.hosts.{worker}: there is no such worker. This run has {', '.join(workers)}.")
    needs = {worker: wants for worker, wants in needs_of(setup).items() if worker in started}
    if not needs:
        return
    if not on_cluster():
        raise BadInput(
            f"run.hosts.{next(iter(needs))} needs a cluster. Add --address, or run here with --set 'run.hosts={{}}'."
        )
    place(needs)
    upload_for([setup.project])  # which refuses code that is too large to send


def worker_configs(setup: Setup, plan: Plan) -> dict[str, WorkerConfig]:
    """Each worker's role, which decides its core and priority, and its needs."""
    configs = {worker: _config_by_load(setup, list(plan.on(worker))) for worker in plan.workers}
    stage_workers = {plan.nodes[name].worker for name in stage_names(setup.pipeline)}
    wide = [worker for worker in stage_workers if configs[worker].role == "heavy"]
    configs |= dict.fromkeys(wide, WorkerConfig("wide", rank=len(wide)))
    world = plan.nodes["world"].worker
    has_core_to_itself = not any(config.role in ("control", "wide") for config in configs.values())
    if setup.problem.period_s < _RESTLESS_BELOW_S and has_core_to_itself and "actor" in plan.on(world):
        configs[world] = replace(configs[world], role="restless")
    needs = needs_of(setup)
    return {worker: replace(config, needs=needs.get(worker, config.needs)) for worker, config in configs.items()}


def _config_by_load(setup: Setup, nodes: list[str]) -> WorkerConfig:
    period_s = setup.problem.period_s
    if "world" in nodes:
        return WorkerConfig("world", period_ns=nanos(period_s))
    if nodes == ["learner"]:
        return WorkerConfig("background")
    costs_s = {"perception": setup.perceive_s}
    if setup.pipeline:
        costs_s |= zip(stage_names(setup.pipeline), setup.layers_s, strict=False)
    else:
        costs_s["actor"] = setup.choose_s
    slow = sum(costs_s.get(node, 0.0) for node in nodes) > max(period_s / 4, _LEAST_HEAVY_S)
    if slow or "learner" in nodes or ("actor" in nodes and setup.searches):
        return WorkerConfig("heavy")
    # Downstream goes first, so that upstream's book-keeping waits for the command.
    return WorkerConfig("control", rank=1 if "actor" in nodes else 0)
