"""The plan of a run: its nodes, how each is made, and where and how urgently each runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from midstride.actors.node import ActorNode
from midstride.actors.perception.history import PerceptionNode
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.planning.deadline import bounded
from midstride.deploy.cluster.code_upload import pack_user_code
from midstride.deploy.cluster.connect import on_cluster, place
from midstride.deploy.cluster.placement import Needs
from midstride.deploy.worker_actor import WorkerConfig
from midstride.devices.device import Device
from midstride.devices.node import WorldConfig, WorldNode
from midstride.learners.node import LearnerNode
from midstride.running.dry_run import dry_run, dry_run_perception
from midstride.running.prepare import Setup
from midstride.running.stage_groups import stage_names
from midstride.runtime.arrays import Weights
from midstride.runtime.durations import MILLISECOND, SECOND, nanos
from midstride.runtime.errors import BadInput
from midstride.runtime.messages import ACTIVATIONS, QUEUE_LENGTH, SHARES, Command, Observation, State, WeightsWanted
from midstride.runtime.node import Context, Handover, Node, NodeSpec, Plan


def needs_of(setup: Setup) -> dict[str, Needs]:
    """Hardware was found by the driver, so its worker stays with the driver."""
    run = setup.experiment.run
    return {
        worker: Needs(host.labels, host.resources, setup.problem.hardware and worker == run.worker_of("world"))
        for worker, host in (run.hosts or {}).items()
        if (host.labels or host.resources) and run.clock == "wall"
    }


def check_hosts(setup: Setup, workers: Sequence[str], started: Sequence[str]) -> None:
    """Refuse, before anything starts, what cannot be placed. An evaluation has not `started` all `workers`."""
    run = setup.experiment.run
    for worker in run.hosts or ():
        if worker not in workers:
            raise BadInput(f"run.hosts.{worker}: there is no such worker. This run has {', '.join(workers)}.")
    if not (needs := {worker: wants for worker, wants in needs_of(setup).items() if worker in started}):
        return
    if not on_cluster():
        raise BadInput(
            f"run.hosts.{next(iter(needs))} needs a cluster. Add --address, or run here with --set 'run.hosts={{}}'."
        )
    place(needs)
    pack_user_code()


_BEAT_NS = 250 * MILLISECOND
_QUEUE_BYTES = 64 * 2**20  # a transition holds two states of float32
_RESENDING_NS = SECOND  # a beat from another host may need several tries
_RESTLESS_BELOW_S = 500e-6  # one sleep in a hundred ends over 50 µs late, so at such periods an inline world takes none
_CHOOSE_S, _TRAIN_S = 10e-6, 100e-6  # charged on the virtual clock for an agent that declares no costs


@dataclass(frozen=True)
class PlanBuilder:
    setup: Setup
    evaluating: Weights | None = None
    """The weights to act greedily on, with no learner."""
    wrap_device: Callable[[Device], Device] | None = None
    """Called in the world's worker, so it must be importable there."""

    def plan(self, steps_so_far: int) -> Plan:
        experiment, period_ns = self.setup.experiment, nanos(self.setup.problem.period_s)
        run = experiment.run
        # With nothing to go wrong on the virtual clock, frequent beats would only cost time.
        beat_ns = max(_BEAT_NS, 100 * period_ns) if run.clock == "virtual" and not experiment.faults else _BEAT_NS
        patience_ns = max(4 * beat_ns, nanos(run.patience) if run.patience else 5 * period_ns)
        sees = (Observation, Command) if experiment.perception.actions else (Observation,)
        nodes = {
            "world": NodeSpec(
                run.worker_of("world"), WorldNode.inputs, WorldNode.outputs, partial(self._world, beat_ns), patience_ns
            ),
            "perception": NodeSpec(
                run.worker_of("perception"), sees, PerceptionNode.outputs, self._perception, patience_ns
            ),
            "actor": NodeSpec(run.worker_of("actor"), ActorNode.inputs, ActorNode.outputs, self._actor, patience_ns),
        }
        if self.evaluating is None:
            worker, patience_ns = run.worker_of("learner"), max(patience_ns, 2 * SECOND)
            nodes["learner"] = NodeSpec(
                worker, LearnerNode.inputs, LearnerNode.outputs, self._learner, patience_ns, True
            )
        if self.setup.pipeline:
            nodes |= self._pipelined(self.setup.pipeline, nodes)
        roaming = [worker for worker, needs in needs_of(self.setup).items() if needs.roams]
        for name, node in nodes.items():
            if node.worker in roaming:
                nodes[name] = replace(node, patience_ns=node.patience_ns + _RESENDING_NS)
        warm_up = partial(dry_run, self.setup, True, self.evaluating is None)
        queue_length = min(max(_QUEUE_BYTES // (8 * self.setup.problem.state_size + 1), 16), QUEUE_LENGTH)
        return Plan(nodes, (run.seed, steps_so_far, self.evaluating is not None), beat_ns, warm_up, queue_length)

    def _pipelined(self, pipeline: Pipeline, nodes: dict[str, NodeSpec]) -> dict[str, NodeSpec]:
        """The stages, and the actor and the learner as they are beside them."""
        actor, worker_of = nodes["actor"], self.setup.experiment.run.worker_of
        inputs = (State, ACTIVATIONS[pipeline.depth], SHARES[0])
        added = {"actor": replace(actor, inputs=inputs, make=partial(self._pipeline_actor, pipeline))}
        for number, name in enumerate(stage_names(pipeline), 1):
            takes: list[type] = [SHARES[number], *[State] * pipeline.reads_state(number)]
            takes += [ACTIVATIONS[number - 1]] if number > 1 else [Command] * pipeline.awaits_commands
            make, gives = partial(self._stage, pipeline, number), (ACTIVATIONS[number], WeightsWanted)
            added[name] = NodeSpec(worker_of(name), tuple(takes), gives, make, actor.patience_ns)
        if learner := nodes.get("learner"):
            shares = [SHARES[number] for number in range(pipeline.depth + 1)]
            added["learner"] = replace(learner, outputs=(*learner.outputs, *shares))
        return added

    def worker_configs(self, plan: Plan) -> dict[str, WorkerConfig]:
        setup, worker_configs = self.setup, {}
        period_s = setup.problem.period_s
        for worker in plan.workers:
            nodes = plan.on(worker)
            cost_s = setup.perceive_s * ("perception" in nodes) + setup.choose_s * ("actor" in nodes)
            if setup.pipeline:
                layers_s = zip(stage_names(setup.pipeline), setup.layers_s, strict=False)
                cost_s = setup.perceive_s * ("perception" in nodes) + sum(s for name, s in layers_s if name in nodes)
            searches = "actor" in nodes and setup.experiment.agent.kind == "mcts"
            if "world" in nodes:
                worker_configs[worker] = WorkerConfig("world", period_ns=nanos(period_s))
            elif list(nodes) == ["learner"]:
                worker_configs[worker] = WorkerConfig("background")
            elif "learner" in nodes or searches or cost_s > max(period_s / 4, 200e-6):
                worker_configs[worker] = WorkerConfig("heavy")
            else:  # downstream goes first, so that upstream's book-keeping waits for the command
                worker_configs[worker] = WorkerConfig("control", rank="actor" in nodes)
        stages = {plan.nodes[name].worker for name in stage_names(setup.pipeline)}
        wide = [worker for worker in stages if worker_configs[worker].role == "heavy"]
        worker_configs |= dict.fromkeys(wide, WorkerConfig("wide", rank=len(wide)))
        if period_s < _RESTLESS_BELOW_S and not any(it.role in ("control", "wide") for it in worker_configs.values()):
            world = plan.nodes["world"].worker
            if "actor" in plan.on(world):
                worker_configs[world] = replace(worker_configs[world], role="restless")
        needs = needs_of(setup)
        return {worker: replace(it, needs=needs.get(worker, it.needs)) for worker, it in worker_configs.items()}

    def check_hosts(self, learning: bool = True) -> None:
        if not self.setup.experiment.run.hosts:
            return
        workers = self.plan(0).workers
        check_hosts(
            self.setup, workers, workers if learning else PlanBuilder(self.setup, evaluating={}).plan(0).workers
        )

    def _world(self, beat_ns: int, context: Context, handover: Handover) -> WorldNode:
        setup = self.setup
        world, run = setup.experiment.world, setup.experiment.run
        device, pipeline = setup.device(), setup.pipeline
        rules = WorldConfig(
            period_ns=nanos(setup.problem.period_s),
            expiry_ns=nanos(world.expiry or math.inf),
            latency_ns=nanos(setup.latency_s),
            stride=pipeline.stride if pipeline else 1,
            filling=pipeline.depth * pipeline.layer_ns // pipeline.period_ns if pipeline else 0,
            safe_action=world.safe_action,
            time_limit_ns=nanos(world.time_limit or math.inf),
            reuse_readings=world.reuse_readings,
            rearms_itself=world.rearm == "auto" or not device.hardware,
            evaluate_every=run.evaluate_every or 0,
            lease_ns=12 * beat_ns,
            until_ns=nanos(run.duration or math.inf),
            until_steps=run.steps or math.inf,
            until_episodes=run.episodes or math.inf,
        )
        return WorldNode(
            context, self.wrap_device(device) if self.wrap_device else device, rules, dict(handover.counts)
        )

    def _perception(self, context: Context, _: Handover) -> PerceptionNode:
        perception = self.setup.perception()
        dry_run_perception(self.setup, perception)
        return PerceptionNode(context, perception, nanos(self.setup.experiment.virtual.perceive))

    def _actor(self, context: Context, _: Handover) -> ActorNode:
        setup, experiment = self.setup, self.setup.experiment
        self._warm_up(acting=True)
        agent = setup.agent()
        greedy = agent.greedy or agent.policy
        policy = agent.policy if self.evaluating is None else greedy
        cost_s = getattr(policy, "choose_s", _CHOOSE_S) if experiment.virtual.act is None else experiment.virtual.act
        policy, greedy = (bounded(context, it, experiment.virtual.simulate) for it in (policy, greedy))
        return ActorNode(
            context, setup.problem, policy, greedy, nanos(cost_s), experiment.agent.learn_first, self.evaluating
        )

    def _pipeline_actor(self, pipeline: Pipeline, context: Context, _: Handover) -> Node:
        from midstride.actors.pipeline.stages import PipelineActor

        self._warm_up(acting=True)
        agent: Any = self.setup.agent()
        policy = agent.policy if self.evaluating is None else agent.greedy
        return PipelineActor(context, pipeline, policy, agent.greedy, self.evaluating)

    def _stage(self, pipeline: Pipeline, number: int, context: Context, _: Handover) -> Node:
        from midstride.actors.pipeline.stages import Stage

        expiry_ns = nanos(self.setup.experiment.world.expiry or math.inf)
        return Stage(context, pipeline, number, expiry_ns, self.evaluating)

    def _learner(self, context: Context, handover: Handover) -> LearnerNode:
        self._warm_up(acting=False)
        learner = self.setup.agent().learner
        if self.setup.pipeline:
            context = replace(context, send=partial(self.setup.pipeline.deal, context.send))
        cost_s = self.setup.experiment.virtual.learn or getattr(learner, "train_s", _TRAIN_S)
        return LearnerNode(context, learner, nanos(self.setup.problem.period_s), max(nanos(cost_s), 1), handover.saved)

    def _warm_up(self, acting: bool) -> None:
        """A new process has yet to load the kernels that the driver compiled."""
        if self.setup.experiment.run.clock == "wall":
            dry_run(self.setup, acting, learning=not acting)
