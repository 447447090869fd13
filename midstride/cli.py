"""The command line. Each command calls the function of the same name, and imports only what it needs."""

import atexit
import gc
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import midstride
from midstride.runtime.errors import BadInput, RunFailed
from midstride.studies import NAMES
from midstride.terminal.arguments import parse_assignments, parse_lists, parse_pairs
from midstride.terminal.last_lines import describe_evaluation, evaluation_as_json, next_steps_after_init
from midstride.terminal.options import (
    Address,
    Arm,
    AsJson,
    Checkpoint,
    Clock,
    Cpus,
    Episodes,
    Folder,
    For,
    Jobs,
    Labels,
    Out,
    Period,
    Resources,
    Seed,
    Set,
    Steps,
    Target,
)
from midstride.terminal.output import print_result, shielded_output
from midstride.terminal.prompts import confirm_motion

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"midstride {version('midstride')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[bool, typer.Option("--version", callback=show_version, help="Show the version.")] = False,
) -> None:
    """Agents that learn while the world keeps moving.

    To begin: midstride run Pendulum-v1 --for 90s
    """


@app.command()
def run(
    target: Target,
    duration: For = None,
    steps: Steps = None,
    episodes: Episodes = None,
    clock: Clock = None,
    period: Period = None,
    seed: Seed = None,
    out: Out = None,
    assignments: Set = None,
    init_from: Annotated[Path | None, typer.Option(metavar="DIR", help="Start from this run's trained agent.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="best|last|TIME", help="Which weights of --init-from. Default: last.")
    ] = None,
    timing_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Simulate with this wall-clock run's delays and costs.")
    ] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also log to DIR/tensorboard.")] = False,
    address: Address = None,
    arm: Arm = False,
) -> None:
    """Learn until the length is reached, or until Ctrl-C."""
    midstride.run(
        target,
        duration=duration,
        steps=steps,
        episodes=episodes,
        clock=clock,
        period=period,
        seed=seed,
        out=out,
        set=parse_assignments(assignments),
        init_from=init_from,
        checkpoint=checkpoint,
        timing_from=timing_from,
        tensorboard=tensorboard,
        address=address,
        arm=arm or confirm_motion,
    )


@app.command()
def resume(
    folder: Folder,
    duration: For = None,
    steps: Steps = None,
    episodes: Episodes = None,
    clock: Clock = None,
    assignments: Set = None,
    checkpoint: Checkpoint = "last",
    code: Annotated[
        str | None,
        typer.Option(
            metavar="stored|new", help="If your code has changed: the folder's copy, or yours with no replay."
        ),
    ] = None,
    address: Address = None,
    arm: Arm = False,
) -> None:
    """Continue a stopped or killed run. A length counts as additional.

    It may run the Python code stored in DIR, so resume only a folder that you trust.
    """
    midstride.resume(
        folder,
        duration=duration,
        steps=steps,
        episodes=episodes,
        clock=clock,
        set=parse_assignments(assignments),
        checkpoint=checkpoint,
        code=code,
        address=address,
        arm=arm or confirm_motion,
    )


@app.command("eval")
def evaluate(
    folder: Folder,
    duration: For = None,
    steps: Steps = None,
    episodes: Episodes = None,
    clock: Clock = None,
    seed: Seed = None,
    assignments: Set = None,
    checkpoint: Checkpoint = "last",
    video: Annotated[bool, typer.Option("--video", help="Film a Gymnasium world, to DIR/eval.mp4.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Film to this file instead.")] = None,
    address: Address = None,
    arm: Arm = False,
    as_json: AsJson = False,
) -> None:
    """Act greedily on a run's weights, without learning. Default: 10 episodes.

    It runs the Python code stored in DIR, so evaluate only a folder that you trust.
    """
    with redirect_stdout(sys.stderr):  # the user's own code may print
        result = midstride.eval(
            folder,
            duration=duration,
            steps=steps,
            episodes=episodes,
            clock=clock,
            seed=seed,
            set=parse_assignments(assignments),
            checkpoint=checkpoint,
            video=out or video,
            address=address,
            arm=arm or confirm_motion,
        )
        if result.video:
            print(f"Wrote {result.video}")
    if as_json:
        print_result(json.dumps(evaluation_as_json(result.summary, result.returns)))
    else:
        print(describe_evaluation(result.summary, result.returns))


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="A run's folder, or several to compare.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: DIR/report.html, or ./comparison.html for several.")
    ] = None,
) -> None:
    """Write an HTML report: is it learning, and was it on time?"""
    print(midstride.report(*folders, out=out))


@app.command()
def replay(folder: Folder, as_json: AsJson = False) -> None:
    """Check a run against its recording. Every command and the final weights are computed again, with no device.

    It runs the Python code stored in DIR, so replay only a folder that you trust.
    """
    with redirect_stdout(sys.stderr):
        result = midstride.replay(folder)
    print(json.dumps(result.as_json()) if as_json else result)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: DIR/policy.npz. Or a .onnx file.")] = None,
    checkpoint: Checkpoint = "last",
) -> None:
    """Write the trained policy as one file. It holds perception too, and `midstride.load_policy` reads it.

    With --out policy.onnx, a sac or dqn policy becomes an ONNX model, which runs without midstride.

    It runs the Python code stored in DIR, so export only a folder that you trust.
    """
    with redirect_stdout(sys.stderr):
        path = midstride.export(folder, out=out, checkpoint=checkpoint)
    print(path)


@app.command()
def arm(folder: Folder) -> None:
    """Let the halted device of a running run move again."""
    midstride.arm(folder)


@app.command()
def park(
    target: Annotated[str, typer.Argument(metavar="FILE|DIR", help="The arm's experiment file, or a run's folder.")],
    assignments: Set = None,
    arm: Arm = False,
) -> None:
    """Slowly fold an SO-101 that was left holding, and release its torque."""
    print(midstride.park(target, set=parse_assignments(assignments), arm=arm or confirm_motion))


@app.command()
def init(
    kind: Annotated[
        str, typer.Argument(metavar="KIND", help="so101, arduino, feetech, dynamixel, gym, device or an example.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files go.")] = Path(),
    emulator: Annotated[bool, typer.Option("--emulator", help="Use an emulated robot, and no hardware.")] = False,
    port: Annotated[str | None, typer.Option(metavar="PATH", help="For so101: the follower's port.")] = None,
    calibration: Annotated[
        str | None, typer.Option(metavar="ID|FILE", help="For so101: which of LeRobot's calibrations.")
    ] = None,
) -> None:
    """Write the files of a working experiment."""
    paths = midstride.init(kind, folder, emulator=emulator, port=port, calibration=calibration)
    print(next_steps_after_init(paths, emulator))


@app.command()
def doctor(
    target: Target,
    assignments: Set = None,
    arm: Annotated[bool, typer.Option("--arm", help="Let your own hardware class be reset, to check it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check a world before running it. Covers the port, timing and stops, or your own Device class. Moves nothing."""
    with redirect_stdout(sys.stderr):
        checkup = midstride.doctor(target, set=parse_assignments(assignments), arm=arm)
    print(json.dumps(checkup.as_json()) if as_json else checkup)
    raise typer.Exit(0 if checkup.ok else 1)


@app.command()
def sweep(
    target: Target,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Try each value. Repeatable.")] = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="Runs of each setting, with seeds from 0.")] = 3,
    duration: For = None,
    steps: Steps = None,
    episodes: Episodes = None,
    clock: Annotated[str | None, typer.Option(metavar="wall|virtual", help="Default: the file's, or virtual.")] = None,
    out: Out = None,
    assignments: Set = None,
    jobs: Jobs = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Run every combination of settings and seeds. The same command continues after an interruption."""
    with redirect_stdout(sys.stderr):
        result = midstride.sweep(
            target,
            vary=parse_lists(vary),
            seeds=seeds,
            duration=duration,
            steps=steps,
            episodes=episodes,
            clock=clock,
            out=out,
            set=parse_assignments(assignments),
            jobs=jobs,
            address=address,
        )
    print_result(
        json.dumps(result.as_json(), default=str) if as_json else f"{result.markdown()}\n\nSaved in {result.folder}"
    )
    if result.failures:
        raise RunFailed(f"{len(result.failures)} of the runs failed. The same command tries them again.")


@app.command()
def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"One of {', '.join(NAMES)}.")],
    quick: Annotated[bool, typer.Option("--quick", help="Only show that it works, within 45 s.")] = False,
    full: Annotated[bool, typer.Option("--full", help="At the paper's size.")] = False,
    wall: Annotated[bool, typer.Option(help="Make the study's confirmations on the wall clock.")] = True,
    out: Out = None,
    jobs: Jobs = None,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Measure a published finding, and write a table and a plot. The same command continues after an interruption."""
    with redirect_stdout(sys.stderr):
        result = midstride.study(name, quick=quick, full=full, wall=wall, out=out, jobs=jobs, address=address)
    print_result(json.dumps(result.as_json()) if as_json else f"{result.markdown()}\n\nSaved in {result.folder}")


@app.command()
def drill(
    target: Target,
    faults: Annotated[
        list[str] | None, typer.Option("--fault", metavar="NAME", help="Only these, such as kill, actor or kill:actor.")
    ] = None,
    period: Period = None,
    assignments: Set = None,
    arm: Arm = False,
    as_json: AsJson = False,
) -> None:
    """Inject faults into a real run. Measures time to safe, time to recover and samples lost."""
    given = parse_assignments(assignments)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = midstride.drill(target, faults=faults or (), period=period, set=given, arm=arm or confirm_motion)
    if as_json:
        print(json.dumps(result.as_json()))
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def head(
    ip: Annotated[str, typer.Argument(metavar="IP", help="This host's address, as the other hosts see it.")],
    port: Annotated[int, typer.Option(metavar="N", help="Where the head listens.")] = 6379,
    labels: Labels = None,
    resources: Resources = None,
    cpus: Cpus = None,
) -> None:
    """Start a cluster on this host, and keep it until Ctrl-C."""
    midstride.head(ip, port=port, labels=parse_pairs(labels, str), resources=parse_pairs(resources, float), cpus=cpus)


@app.command()
def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The head's.")],
    ip: Annotated[str | None, typer.Option("--ip", metavar="IP", help="This host's. Default: found by route.")] = None,
    labels: Labels = None,
    resources: Resources = None,
    cpus: Cpus = None,
) -> None:
    """Add this host to a cluster until Ctrl-C. It joins again by itself after a loss of the connection."""
    midstride.join(address, ip=ip, labels=parse_pairs(labels, str), resources=parse_pairs(resources, float), cpus=cpus)


def main() -> None:
    # The libraries make half a million objects. Collecting among them, at import and at exit, would be a third of a
    # short command's time. The last to be registered runs first, so the user's garbage still closes its files.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    atexit.register(gc.collect)
    with shielded_output():
        try:
            app()
        except (BadInput, RunFailed) as error:
            print(f"midstride: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, BadInput) else 1)
