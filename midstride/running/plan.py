"""The plan of a run: its nodes, the topics between them, and how each node is made."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from midstride.actors.node import ActorNode
from midstride.actors.perception.node import PerceptionNode
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.planning.deadline import bounded
from midstride.actors.policy import Policy
from midstride.config.agents.custom import CustomAgentSettings
from midstride.deploy.worker_actor import WorkerConfig
from midstride.devices.control import WorldConfig
from midstride.devices.device import Device
from midstride.devices.node import WorldNode
from midstride.learners.first_updates import FirstUpdates
from midstride.learners.node import LearnerNode
from midstride.running.dry_run import dry_run, dry_run_perception
from midstride.running.setup import Setup
from midstride.running.stage_groups import stage_names
from midstride.running.workers import check_hosts, needs_of, worker_configs
from midstride.runtime.arrays import Weights
from midstride.runtime.durations import MILLISECOND, SECOND, Nanos, nanos
from midstride.runtime.messages import Publication
from midstride.runtime.node import Context, Handover, Node, NodeSpec, Plan
from midstride.runtime.slow_calls import CLOSE_NS, SLOW_CALL_NS, limit_ns
from midstride.runtime.topics import QUEUE_LENGTH, instance

_BEAT_NS = 250 * MILLISECOND
_LEASE_BEATS = 12
_QUEUE_BYTES = 64 * 2**20
_LEAST_QUEUE_LENGTH = 16
_LEARNER_PATIENCE_NS = 2 * SECOND
_RESENDING_NS = SECOND  # a beat from another host may need several tries


@dataclass(frozen=True)
class PlanBuilder:
    """Its `_make` methods run in the workers, each where its node is placed."""

    setup: Setup
    evaluating: Weights | None = None
    """The weights to act greedily on, with no learner."""
    wrap_device: Callable[[Device], Device] | None = None
    """Called in the world's worker, so it must be importable there."""

    def plan(self, steps_so_far: int) -> Plan:
        """`steps_so_far` joins the seed, so that a resumed run does not repeat its draws."""
        setup, run = self.setup, self.setup.experiment.run
        beat_ns = _BEAT_NS
        if run.clock == "virtual" and not setup.experiment.faults:  # nothing can go wrong, so beats only cost time
            beat_ns = max(beat_ns, 100 * nanos(setup.problem.period_s))
        nodes = self._nodes(beat_ns)
        roaming = [worker for worker, needs in needs_of(setup).items() if needs.roams]
        for name, node in nodes.items():
            if node.worker in roaming:
                nodes[name] = replace(node, patience_ns=node.patience_ns + _RESENDING_NS)
        warm_up = partial(dry_run, setup, True, self.evaluating is None)
        transition_bytes = 8 * setup.problem.state_size + 1  # two states of float32
        queue_length = min(max(_QUEUE_BYTES // transition_bytes, _LEAST_QUEUE_LENGTH), QUEUE_LENGTH)
        return Plan(nodes, (run.seed, steps_so_far, self.evaluating is not None), beat_ns, warm_up, queue_length)

    def worker_configs(self, plan: Plan) -> dict[str, WorkerConfig]:
        return worker_configs(self.setup, plan)

    def check_hosts(self, learning: bool = True) -> None:
        if self.setup.experiment.run.hosts:
            workers = self.plan(0).workers
            started = workers if learning else PlanBuilder(self.setup, evaluating={}).plan(0).workers
            check_hosts(self.setup, workers, started)

    def _nodes(self, beat_ns: Nanos) -> dict[str, NodeSpec]:
        experiment, worker_of = self.setup.experiment, self.setup.experiment.run.worker_of
        asked_ns = nanos(experiment.run.patience) if experiment.run.patience else 5 * nanos(self.setup.problem.period_s)
        patience_ns = max(4 * beat_ns, asked_ns)
        replayable = partial(NodeSpec, patience_ns=patience_ns, replayable=True)
        make_world = partial(self._make_world, beat_ns)
        seen = ("observations", "commands") if experiment.perception.actions else ("observations",)
        nodes = {
            "world": NodeSpec(worker_of("world"), WorldNode.inputs, WorldNode.outputs, make_world, patience_ns),
            "perception": replayable(worker_of("perception"), seen, PerceptionNode.outputs, self._make_perception),
            "actor": replayable(worker_of("actor"), ActorNode.inputs, ActorNode.outputs, self._make_actor),
        }
        if self.evaluating is None:
            learner = replayable(worker_of("learner"), LearnerNode.inputs, LearnerNode.outputs, self._make_learner)
            nodes["learner"] = replace(learner, patience_ns=max(patience_ns, _LEARNER_PATIENCE_NS), restores=True)
        if self.setup.pipeline:
            nodes |= self._pipelined(self.setup.pipeline, nodes)
        return nodes

    def _pipelined(self, pipeline: Pipeline, nodes: dict[str, NodeSpec]) -> dict[str, NodeSpec]:
        """The stages, and the actor and the learner as they are beside them. Share 0 of the weights is the actor's."""
        actor = nodes["actor"]
        heard = ("states", instance("layer", pipeline.depth), instance("share", 0))
        added = {"actor": replace(actor, inputs=heard, make=partial(self._make_pipeline_actor, pipeline))}
        for number, name in enumerate(stage_names(pipeline), 1):
            inputs = [instance("share", number)]
            if pipeline.reads_state(number):
                inputs.append("states")
            if number > 1:
                inputs.append(instance("layer", number - 1))
            elif pipeline.awaits_commands:
                inputs.append("commands")
            added[name] = replace(
                actor,
                worker=self.setup.experiment.run.worker_of(name),
                inputs=tuple(inputs),
                outputs=(instance("layer", number), "wanted"),
                make=partial(self._make_stage, pipeline, number),
            )
        if "learner" in nodes:
            shares = tuple(instance("share", number) for number in range(pipeline.depth + 1))
            added["learner"] = replace(nodes["learner"], outputs=shares)
        return added

    def _make_world(self, beat_ns: Nanos, context: Context, handover: Handover) -> WorldNode:
        setup = self.setup
        world, run, pipeline = setup.experiment.world, setup.experiment.run, setup.pipeline
        device = setup.device()
        config = WorldConfig(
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
            lease_ns=_LEASE_BEATS * beat_ns,
            slow_call_ns=limit_ns(SLOW_CALL_NS, run.patience),
            close_ns=limit_ns(CLOSE_NS, run.patience),
            until_ns=nanos(run.duration or math.inf),
            until_steps=run.steps or math.inf,
            until_episodes=run.episodes or math.inf,
        )
        return WorldNode(context, self.wrap_device(device) if self.wrap_device else device, config, handover.counts)

    def _make_perception(self, context: Context, _: Handover) -> PerceptionNode:
        perception = self.setup.perception()
        dry_run_perception(self.setup, perception)
        return PerceptionNode(context, perception, nanos(self.setup.experiment.virtual.perceive))

    def _make_actor(self, context: Context, _: Handover) -> ActorNode:
        experiment = self.setup.experiment
        policy, greedy = self._policies()
        cost_s = policy.choose_s if experiment.virtual.act is None else experiment.virtual.act
        policy, greedy = (bounded(context, it, experiment.virtual.simulate) for it in (policy, greedy))
        return ActorNode(
            context, self.setup.problem, policy, greedy, nanos(cost_s), experiment.agent.learn_first, self.evaluating
        )

    def _make_pipeline_actor(self, pipeline: Pipeline, context: Context, _: Handover) -> Node:
        from midstride.actors.pipeline.stages import PipelineActor  # numba takes long to import

        return PipelineActor(context, pipeline, *self._policies(), self.evaluating)

    def _make_stage(self, pipeline: Pipeline, number: int, context: Context, _: Handover) -> Node:
        from midstride.actors.pipeline.stages import Stage

        expiry_ns = nanos(self.setup.experiment.world.expiry or math.inf)
        return Stage(context, pipeline, number, expiry_ns, self.evaluating)

    def _make_learner(self, context: Context, handover: Handover) -> LearnerNode:
        setup = self.setup
        self._warm_up(acting=False)
        learner = setup.learner()
        cost_ns = max(nanos(setup.experiment.virtual.learn or learner.train_s), 1)
        publish = partial(_publish_shares, context, setup.pipeline) if setup.pipeline else None
        run, first_updates = setup.experiment.run, None
        if run.clock == "wall" and isinstance(setup.experiment.agent, CustomAgentSettings):  # ours are compiled by now
            first_updates = FirstUpdates(context, learner, limit_ns(SLOW_CALL_NS, run.patience))
        period_ns = nanos(setup.problem.period_s)
        return LearnerNode(context, learner, period_ns, cost_ns, handover.saved, publish, first_updates)

    def _policies(self) -> tuple[Policy, Policy]:
        """For ordinary episodes, and for greedy ones."""
        self._warm_up(acting=True)
        policy, greedy = self.setup.policies()
        return (policy if self.evaluating is None else greedy), greedy

    def _warm_up(self, acting: bool) -> None:
        """A new process has yet to load the kernels that the driver compiled."""
        if self.setup.experiment.run.clock == "wall":
            dry_run(self.setup, acting, learning=not acting)


def _publish_shares(context: Context, pipeline: Pipeline, publication: Publication) -> None:
    """Each stage gets only its own layer, so whole weights never travel."""
    for number in range(pipeline.depth + 1):
        share = pipeline.share(publication.weights, number)
        context.send_on(
            instance("share", number), Publication(publication.lineage, publication.version, None, share, [])
        )
