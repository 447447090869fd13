"""World → perception → actor → world in other transports.

They pass fixed bytes on. With `working`, they step Pendulum, pass its arrays and run a 64×64 policy in numpy.
Each function gives p50 and p99 in µs, and the share of ticks on time.
"""

import gc
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from turns import command

from midstride.deploy.embedded import embedded_ray
from midstride.deploy.processes import with_descendants
from midstride.runtime.clocks.cores import Cores, claim_cores, pin, take_io_role, take_role

FRAME = bytes(80)  # about the size of Pendulum's messages
WARM_TRIPS = 300
HOPS = {"world": ("world", 0), "perception": ("control", 0), "actor": ("control", 1)}


def take_place(hop, cores, real_time=True):
    """As a worker of ours would. The transport's own threads are treated like our I/O thread."""
    role, rank = HOPS[hop]
    pin(os.getpid(), frozenset({cores.control}))
    gc.disable()
    if not real_time:
        return
    if "real-time" in take_io_role(role, cores, rank):
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setscheduler(int(thread.name), os.SCHED_FIFO, os.sched_getparam(0))
    take_role(role, cores, rank)


class Job:
    """What the world and the actor do between messages."""

    def __init__(self, working):
        self._working = working
        if working:
            import gymnasium

            self._env = gymnasium.make("Pendulum-v1").unwrapped
            rng = np.random.default_rng(0)
            self._env.reset(seed=0)
            self._layers = [rng.standard_normal(shape, np.float32) / 8 for shape in ((3, 64), (64, 64), (64, 1))]

    def read(self, action):
        return self._env.step(np.zeros(1) if action is None else action)[0] if self._working else FRAME

    def act(self, state):
        if not self._working:
            return state
        first, second, last = self._layers
        return np.tanh(np.maximum(np.maximum(state @ first, 0) @ second, 0) @ last)


def tick(round_trip, period_ns, seconds, working=False):
    """The world's loop: absolute deadlines, and a late tick is skipped."""
    job = Job(working)
    action = None
    for _ in range(WARM_TRIPS):
        action = round_trip(job.read(action))
    ticks = round(seconds * 1e9 / period_ns)
    reactions = []
    on_time = 0
    due = time.monotonic_ns()
    end = due + ticks * period_ns
    while (due := due + period_ns) <= end:
        if time.monotonic_ns() - due > period_ns:
            continue
        time.sleep(max(0, due - min(60_000, period_ns // 8) - time.monotonic_ns()) / 1e9)
        while time.monotonic_ns() < due:
            pass
        observation = job.read(action)
        read = time.monotonic_ns()
        action = round_trip(observation)
        arrived = time.monotonic_ns()
        reactions.append((arrived - read) / 1e3)
        on_time += arrived - due <= period_ns
    return [*np.percentile(reactions, [50, 99]), on_time / ticks]


def saturate(cores):
    take_role("background", cores)
    matrix = np.ones((100, 64), np.float32)
    while True:
        matrix.T @ matrix


@contextmanager
def processes(*jobs):
    started = [multiprocessing.get_context("spawn").Process(target=target, args=args) for target, *args in jobs]
    try:
        for process in started:
            process.start()
        yield
    finally:
        for process in started:
            process.kill()
            process.join()


def zmq_ends(folder, cores, hop, sink):
    import zmq

    context = zmq.Context()
    inlet = context.socket(zmq.PULL)
    outlet = context.socket(zmq.PUSH)
    inlet.bind(f"ipc://{folder}/{hop}")
    outlet.connect(f"ipc://{folder}/{sink}")
    take_place(hop, cores)
    return inlet, outlet


def zmq_relay(*where):
    inlet, outlet = zmq_ends(*where)
    while True:
        outlet.send(inlet.recv())


def pyzmq(period_ns, seconds, _):
    with (
        tempfile.TemporaryDirectory() as folder,
        claim_cores() as cores,
        processes(
            (saturate, cores),
            (zmq_relay, folder, cores, "perception", "actor"),
            (zmq_relay, folder, cores, "actor", "world"),
        ),
    ):
        inlet, outlet = zmq_ends(folder, cores, "world", "perception")
        return tick(lambda frame: outlet.send(frame) or inlet.recv(), period_ns, seconds)


class Hop:
    def place(self, *where):
        take_place(*where)

    def relay(self, frame):
        return frame

    def employ(self, working):
        self._job = Job(working)

    def act(self, state):
        return self._job.act(state)

    def link(self, following):
        self._following = following
        self._arrived = threading.Semaphore(0)

    def forward(self, frame):
        self._following.forward.remote(frame)


class RayWorld(Hop):
    def forward(self, frame):
        self._arrived.release()

    def run(self, period_ns, seconds):
        return tick(lambda frame: (self._following.forward.remote(frame), self._arrived.acquire()), period_ns, seconds)


@contextmanager
def ray_hops():
    with claim_cores() as cores, processes((saturate, cores)), embedded_ray(cpus=3) as daemons:
        import ray

        for process in with_descendants(daemons):
            pin(process.pid, cores.others)
        yield ray, cores, [ray.remote(Hop).remote() for _ in range(2)]


def ray_calls(period_ns, seconds, _):
    """Each actor calls the next, which is quicker than chaining references through the caller."""
    with ray_hops() as (ray, cores, others):
        world = ray.remote(max_concurrency=2)(RayWorld).remote()
        ring = [world, *others]
        ray.get([actor.link.remote(ring[(index + 1) % 3]) for index, actor in enumerate(ring)])
        ray.get(world.run.remote(period_ns, 0.01))  # so that all its threads exist
        ray.get([actor.place.remote(hop, cores) for hop, actor in zip(HOPS, ring, strict=True)])
        return ray.get(world.run.remote(period_ns, seconds))


def ray_compiled(period_ns, seconds, working, _):
    with ray_hops() as (ray, cores, (perception, actor)):
        from ray.dag import InputNode

        ray.get(actor.employ.remote(working))
        ray.get([perception.place.remote("perception", cores, False), actor.place.remote("actor", cores, False)])
        with InputNode() as observation:
            graph = actor.act.bind(perception.relay.bind(observation)).experimental_compile()
        take_place("world", cores, real_time=False)
        return tick(lambda value: graph.execute(value).get(), period_ns, seconds, working)


def dora_node(hop, control, others, period_ns, seconds, working):
    import pyarrow
    from dora import Node

    node = Node()
    job = Job(working)
    take_place(hop, Cores(control, frozenset(others)))

    def round_trip(value):
        node.send_output("out", pyarrow.array(value) if working else value)
        command = node.next()["value"]
        return command.to_numpy() if working else command

    if hop == "world":
        time.sleep(1)  # for the direct links between the nodes
        Path("result.json").write_text(json.dumps(tick(round_trip, period_ns, seconds, working)))
        return
    for event in node:
        if event["type"] == "INPUT":
            acts = working and hop == "actor"
            node.send_output("out", pyarrow.array(job.act(event["value"].to_numpy())) if acts else event["value"])


def dora(period_ns, seconds, working, _):
    with tempfile.TemporaryDirectory() as folder, claim_cores() as cores, processes((saturate, cores)):
        nodes = []
        for hop, source in zip(HOPS, ("actor", "world", "perception"), strict=True):
            script = Path(folder, hop)
            words = command(sys.executable, dora_node, hop, cores.control, [*cores.others], period_ns, seconds, working)
            script.write_text(f"#!/bin/sh\nexec {shlex.join(words)}\n")
            script.chmod(0o700)
            inputs = {"in": {"source": f"{source}/out", "queue_size": 1}}
            nodes.append({"id": hop, "path": str(script), "inputs": inputs, "outputs": ["out"]})
        Path(folder, "flow.yml").write_text(json.dumps({"nodes": nodes}))
        os.sched_setaffinity(0, cores.others)
        program = Path(sys.executable).with_name("dora")
        subprocess.run([program, "run", "flow.yml"], cwd=folder, check=True, timeout=seconds + 60)
        return json.loads(Path(folder, "result.json").read_text())
