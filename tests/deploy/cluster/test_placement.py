import socket

import pytest

import midstride
from midstride import BadInput
from midstride.deploy.cluster.connect import quickest, split_address
from midstride.deploy.cluster.placement import ClusterHost, Needs, assign

from support.toys import play


def host(name, labels=None, port=0, **resources):
    return ClusterHost(name, name, port, labels or {}, resources, resources)


ROBOT, SMALL, LARGE = (
    host("robot"),
    host("small", {"role": "trainer"}, GPU=1),
    host("large", {"role": "trainer"}, GPU=2),
)


def placed(**needs):
    return {worker: found.id for worker, found in assign(needs, [ROBOT, LARGE, SMALL], ROBOT).items()}


def test_workers_go_by_label_and_resource_and_the_choosiest_goes_first():
    one, two = Needs(resources={"GPU": 1}), Needs(resources={"GPU": 2})
    assert placed(world=Needs(), actor=one, learner=two) == {"world": "robot", "actor": "small", "learner": "large"}
    assert set(placed(actor=Needs({"role": "trainer"}), learner=Needs({"role": "trainer"})).values()) == {"large"}


def test_an_impossible_placement_says_what_is_missing_and_what_there_is():
    with pytest.raises(
        BadInput, match=r"run.hosts.learner needs a host with the label role=cook.*small \(role=trainer"
    ):
        placed(learner=Needs({"role": "cook"}))
    with pytest.raises(BadInput, match=r"2 GPU free beside what goes to the actor"):
        placed(actor=Needs(resources={"GPU": 2}), learner=Needs(resources={"GPU": 2}))


def test_a_device_is_never_placed_away_from_its_port():
    assert assign({"world": Needs({"role": "trainer"}, plugged_in=True)}, [LARGE, SMALL], SMALL) == {"world": SMALL}
    with pytest.raises(BadInput, match="the device is plugged in here"):
        placed(world=Needs({"role": "trainer"}, plugged_in=True))


def test_only_a_host_that_answers_is_chosen():
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        up, down = (ClusterHost(str(it.fileno()), *it.getsockname()) for it in (listening, deaf))
        assert quickest([down, up], preferred=down.id) == up
        assert quickest([down], preferred=down.id) is None
        with pytest.raises(BadInput, match="No Ray head answers"):
            play(clock="wall", address=f"127.0.0.1:{down.port}")


@pytest.mark.parametrize(
    ("changes", "options", "complaint"),
    [
        ({"run.hosts.learner.labels.role": "trainer"}, {"clock": "wall"}, "needs a cluster. Add --address"),
        ({"run.hosts.lerner.labels.role": "trainer"}, {}, "no such worker. This run has world, perception"),
        ({"run.hosts.learner.resources.GPU": 1.5}, {}, "whole number"),
        ({"run.hosts.learner.resources.GPU": -1}, {}, "greater than"),
        ({"run.hosts.learner.label": "x"}, {}, "Unknown key run.hosts.learner.label"),
        ({}, {"address": "127.0.0.1:1"}, "virtual clock is a single process"),
        ({}, {"address": "ray://127.0.0.1:1", "clock": "wall"}, "not the address of a Ray head"),
    ],
)
def test_bad_placements_are_refused_before_a_folder_is_made(changes, options, complaint, tmp_path):
    with pytest.raises(BadInput, match=complaint):
        play(changes, steps=5, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_clusters_experiment_runs_unchanged_on_the_virtual_clock():
    assert play({"run.hosts.learner.labels.role": "trainer"}, steps=20).returns == play(steps=20).returns


def test_addresses():
    assert [split_address(it) for it in ("robot", " robot:7 ", "[::1]:7")] == [
        ("robot", 6379),
        ("robot", 7),
        ("::1", 7),
    ]
    with pytest.raises(BadInput, match="is not an address of this host"):
        midstride.head("robot")
    with pytest.raises(BadInput, match="is no label"):
        midstride.join("127.0.0.1:1", labels={"role": "two words"})
