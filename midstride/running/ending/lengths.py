"""A run's length: extends it for `resume`, and guards against waiting for an episode that never ends."""

from dataclasses import replace
from pathlib import Path

import gymnasium

from midstride.config.worlds.gym import GymSettings
from midstride.running.session import Session, Watcher
from midstride.running.setup import Setup
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.storage.run_folder import EPISODES, read_episodes, read_summary
from midstride.runtime.storage.store import Store

LONG_EPISODE_STEPS = 10_000
_FIX = "Give a length with --for or --steps, or set world.time_limit."


def extended(setup: Setup, store: Store, more: bool) -> Setup:
    """For `resume`. With `more`, the experiment's lengths count from where the run stands."""
    settings = setup.experiment.run
    counts = store.metrics.counts
    so_far = {"duration": store.metrics.world_seconds, "steps": counts["steps"], "episodes": counts["episodes"]}
    given = {"duration": settings.duration, "steps": settings.steps, "episodes": settings.episodes}
    lengths = {key: length for key, length in given.items() if length}
    if more:
        totals = {key: round(length + so_far[key], 9) for key, length in lengths.items()}
        return replace(setup, experiment=replace(setup.experiment, run=settings.model_copy(update=totals)))
    if any(so_far[key] >= length for key, length in lengths.items()):
        raise BadInput(f"{store.folder} has reached its end. Say how much more: --for, --steps or --episodes.")
    return setup


def bounded_for_evaluation(setup: Setup, folder: Path, watch: Watcher | None) -> tuple[Setup, Watcher | None]:
    """Give an evaluation's episodes a time limit if they have none, since a greedy policy can circle for ever.

    Returns the new setup, and `watch` with a notice added for the first episode that is cut.
    """
    if not _waits_for_episodes(setup):
        return setup, watch
    longest = max((row.steps for row in read_episodes(folder / EPISODES)), default=0)
    if not longest:
        steps = read_summary(folder).get("steps", 0)
        raise BadInput(
            f"No episode ended in the {steps:,} steps of {folder}, so --episodes may never be reached. {_FIX}"
        )
    most_steps = max(LONG_EPISODE_STEPS, 2 * longest)
    world = setup.experiment.world.model_copy(update={"time_limit": most_steps * setup.problem.period_s})
    told = False

    def tell_of_a_cut(session: Session) -> None:
        nonlocal told
        if not told and any(row.steps >= most_steps for row in session.store.episodes[-100:]):
            told = True
            session.store.notice(f"An episode did not end by itself, and was cut at {most_steps:,} steps.")
        if watch:
            watch(session)

    return replace(setup, experiment=replace(setup.experiment, world=world)), tell_of_a_cut


def watching_for_an_episode(watch: Watcher | None) -> Watcher:
    """Adds a notice for a run whose only length is in episodes, once none has ended for long."""
    told = False

    def watch_too(session: Session) -> None:
        nonlocal told
        if not told and _no_episode_in(session, LONG_EPISODE_STEPS):
            told = True
            session.store.notice(f"No episode has ended in {LONG_EPISODE_STEPS:,} steps, so this run may never. {_FIX}")
        if watch:
            watch(session)

    return watch_too


def give_up_without_an_episode(session: Session) -> None:
    """A `Watcher` that fails an unattended run, such as a sweep's, whose episodes never end."""
    if _no_episode_in(session, 100 * LONG_EPISODE_STEPS) and not session.over:
        raise RunFailed(f"No episode ended in {100 * LONG_EPISODE_STEPS:,} steps. {_FIX}")


def _no_episode_in(session: Session, steps: int) -> bool:
    counts = session.store.metrics.counts
    return not counts["episodes"] and counts["steps"] >= steps and _waits_for_episodes(session.builder.setup)


def _waits_for_episodes(setup: Setup) -> bool:
    """Whether only an episode's end can end the run, and nothing is known to bring one about."""
    run = setup.experiment.run
    world = setup.experiment.world
    if run.steps or run.duration or not run.episodes or world.time_limit:
        return False
    if isinstance(world, GymSettings):
        spec = gymnasium.registry.get(world.id.rpartition(":")[2])
        registered_limit = spec.max_episode_steps if spec else None
        return not world.options.get("max_episode_steps", registered_limit)
    return not dict(world).get("step_limit")  # only some worlds have this key
