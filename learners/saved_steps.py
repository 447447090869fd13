"""Transitions as plain arrays, for a learner that must save the steps that it is holding."""

from collections.abc import Sequence

import numpy as np

from midstride.actors.saved_state import as_section, section
from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.experience import Choice, Transition

_PLAIN_FIELDS = ("reward", "elapsed_s", "terminated", "follows", "version", "number")
_PLAIN_CHOICE_FIELDS = ("log_probability", "hold", "held")


def save_steps(steps: Sequence[Transition]) -> Arrays:
    """One array for each field that the built-in learners read.

    So `applied` and `acted_by` are left out. A choice's `extras` are kept if they are an array, and come back flat.
    """
    choices = [step.choice for step in steps]
    next_choices = [step.next_choice for step in steps if step.next_choice is not None]
    saved = {field: np.array([getattr(step, field) for step in steps]) for field in _PLAIN_FIELDS}
    saved["state"] = np.array([step.state for step in steps])
    saved["next_state"] = np.array([step.next_state for step in steps])
    saved["has_next_choice"] = np.array([step.next_choice is not None for step in steps])
    return saved | as_section("choice", _save_choices(choices)) | as_section("next_choice", _save_choices(next_choices))


def restore_steps(saved: Arrays) -> list[Transition]:
    """The steps that `save_steps` was given."""
    next_choices = iter(_restore_choices(section("next_choice", saved)))
    return [
        Transition(
            state=saved["state"][index].copy(),
            choice=choice,
            next_state=saved["next_state"][index].copy(),
            next_choice=next(next_choices) if saved["has_next_choice"][index] else None,
            **{field: saved[field][index].item() for field in _PLAIN_FIELDS},
        )
        for index, choice in enumerate(_restore_choices(section("choice", saved)))
    ]


def _save_choices(choices: Sequence[Choice]) -> Arrays:
    saved = {field: np.array([getattr(choice, field) for choice in choices]) for field in _PLAIN_CHOICE_FIELDS}
    saved["action"] = np.array([choice.action for choice in choices])
    saved["has_extras"] = np.array([isinstance(choice.extras, np.ndarray) for choice in choices])
    extras = [choice.extras.ravel() for choice in choices if isinstance(choice.extras, np.ndarray)]
    saved["extras"] = np.concatenate(extras) if extras else np.zeros(0)
    saved["extras_ends"] = np.cumsum([len(array) for array in extras], dtype=np.int64)
    return saved


def _restore_choices(saved: Arrays) -> list[Choice]:
    extras = iter(np.split(saved["extras"].copy(), saved["extras_ends"]))
    choices = []
    for index, has_extras in enumerate(saved["has_extras"]):
        action: Array = saved["action"][index]
        choices.append(
            Choice(
                action=action.copy() if action.ndim else int(action),
                extras=next(extras) if has_extras else None,
                **{field: saved[field][index].item() for field in _PLAIN_CHOICE_FIELDS},
            )
        )
    return choices
