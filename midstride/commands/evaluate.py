"""`eval`: act greedily on a run's weights, without learning."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from midstride.commands.video import VIDEO, ask_for_frames, filming
from midstride.config.load import Draft, run_changes
from midstride.config.worlds.given import EnvironmentSource
from midstride.running.ending.lengths import bounded_for_evaluation
from midstride.running.launch import Arming, Result, check_armed, launch, prepare, show_notices
from midstride.running.plan import PlanBuilder
from midstride.running.saved_runs import given_again, reopening, transfer
from midstride.running.saved_runs.folders import run_folder, trained
from midstride.running.session import Watcher
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.store import Store

DEFAULT_EPISODES = 10
DEFAULT_STEPS = 20_000


def eval(
    folder: Folder,
    *,
    env: EnvironmentSource | None = None,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    seed: int | None = None,
    set: Mapping[str, object] | None = None,
    checkpoint: str | float = "last",
    video: Folder | bool = False,
    address: str | None = None,
    arm: Arming = False,
    quiet: bool = False,
    watch: Watcher | None = None,
) -> Result:
    """Act greedily on a checkpoint's weights, with the code that the folder keeps, learning and writing nothing.

    The default length is 10 episodes or 20,000 steps, whichever comes first. `checkpoint` is "best", "last" or a world
    time. `video` films a Gymnasium world, on the virtual clock: to the given file, or if True to `eval.mp4` in the
    folder. `env` and limits are as for `resume`, and the other arguments as for `run`.
    """
    folder = run_folder(folder)
    store = Store(None)
    if duration is None and steps is None and episodes is None:
        steps = DEFAULT_STEPS
        episodes = DEFAULT_EPISODES
    checkpoints = trained(folder, store.notice, checkpoint)
    changes = given_again.environment_changes(folder, env) | run_changes(set, duration, steps, episodes, clock, seed)
    drafted = _experiment(folder, checkpoints, changes, store.notice)

    video_path = None
    if video:
        video_path = drafted.reachable(folder / VIDEO if video is True else Path(video).expanduser())
        ask_for_frames(drafted, clock)
    folder = drafted.reachable(folder)
    notices_shown = show_notices(store, quiet)

    with ExitStack() as stack:
        setup = prepare(stack, drafted, address, quiet, learning=False)
        given_again.check_same_spaces(setup, folder)
        transfer.check_fit(setup, checkpoints.weights)
        setup, watch = bounded_for_evaluation(setup, folder, watch)
        check_armed(setup, arm)
        transfer.note_action_range(setup, store.notice)
        wrap_device = None
        if video_path:
            wrap_device = stack.enter_context(filming(video_path, setup.device(), setup.problem.period_s))
        builder = PlanBuilder(setup, checkpoints.weights, wrap_device)
        result = launch(builder, store, folder.name, quiet, watch, notices_shown=notices_shown)

    result.summary["checkpoint"] = checkpoints.description
    result.summary["weights_sha256"] = checkpoints.weights_sha256
    return replace(result, video=video_path)


def _experiment(
    folder: Path, checkpoints: Checkpoints, changes: Mapping[str, object], notice: reopening.Notice
) -> Draft:
    """The run's experiment and code as of the checkpoint, without the settings that serve only training."""
    drafted = reopening.for_checkpoint(folder, checkpoints, notice)
    drafted = reopening.with_tighter_limits(folder, drafted, notice)
    drafted = drafted.changed({"faults": [], **changes})
    drafted = transfer.keeping_meaning(drafted, folder)
    drafted.tables["run"].pop("evaluate_every", None)
    drafted.tables["run"].pop("tensorboard", None)
    return drafted
