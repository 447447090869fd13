"""Contenders take turns, each in a process of its own, so that a drift of the machine falls on all alike."""

import json
import os
import statistics
import subprocess
import sys
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).resolve().parent
OURS = sys.executable
# The peers borrow our pinning and our loopback-only Ray. BLAS is left to choose its best kernels, on one thread.
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith(("OPENBLAS_", "PYTHONDONT"))} | {
    "PYTHONPATH": os.pathsep.join([str(HERE.parent), str(HERE)]),
    "OMP_NUM_THREADS": "1",
    "DORA_ZENOH_MULTICAST": "off",
}


def command(python, function, *arguments):
    module = Path(function.__code__.co_filename).stem
    return [python, __file__, module, function.__name__, json.dumps(arguments)]


def call(python, function, *arguments):
    """The result of a function of one of these modules, in a new process. Arguments and result go as JSON."""
    done = subprocess.run(command(python, function, *arguments), env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{function.__name__}{arguments} failed:\n{done.stderr[-4000:]}")
    result = json.loads(done.stdout.rpartition("RESULT")[2].splitlines()[0])
    print(f"  {function.__name__}{arguments}: {result}"[:200], file=sys.stderr, flush=True)
    return result


def take_turns(contenders, rounds):
    """Each contender is (python, function, *arguments), and also gets the round's number as its last argument."""
    results = {name: [] for name in contenders}
    for number in range(rounds):
        for name, contender in contenders.items():
            results[name].append(call(*contender, number))
    return results


def medians(runs):
    return [statistics.median(figure) for figure in zip(*runs, strict=True)]


def use_one_core():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def ratio_line(what, ratio):
    return f"- {what}: {ratio:.2f}x."


if __name__ == "__main__":
    outcome = getattr(import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))
    print(f"\nRESULT{json.dumps(outcome)}", flush=True)
