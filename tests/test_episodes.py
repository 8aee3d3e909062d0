"""Whole episodes, and the seeds that they are played on."""

import os
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import envs
from envs.playing.episodes import TRAINING_SEEDS
from envs.playing.lanes import side_by_side

SETUP = envs.Setup("CarRacing-v3", "green", size=24, frame_skip=8, frame_stack=2)


def wobble(observations):
    """A policy that depends on what it sees."""
    return np.cos(observations.sum(axis=(1, 2, 3, 4))[:, None] * np.arange(1, 6))


@pytest.mark.slow
@pytest.mark.parametrize("game", ["CarRacing", "Breakout"])
def test_an_episode_does_not_depend_on_how_many_run_at_once_or_where(game, monkeypatch):
    monkeypatch.setattr("envs.playing.homes.FRAMES_FOR_A_WORKER", 1)
    setup = envs.Setup(game, "green", size=24, frame_skip=4, sticky_actions=0.25)

    def played(lanes, workers=1):
        monkeypatch.setattr("envs.playing.lanes.LANES", lanes)
        episodes = envs.play(setup, lambda seen: wobble(seen)[:, :4], range(3), True, max_steps=60, num_workers=workers)
        return sorted(episodes, key=lambda episode: episode.seed)

    alone = played(lanes=1)
    assert alone == played(lanes=3) == played(lanes=2, workers=2)
    assert len({tuple(episode.actions) for episode in alone}) == 3
    assert all(episode.capped and len(episode.actions) == 60 for episode in alone)


def test_two_teams_give_the_policy_the_same_batches_whatever_the_number_of_workers(monkeypatch):
    monkeypatch.setattr("envs.playing.lanes.LANES", 6)

    def count_to(seed, env):
        for step in range(1 + seed % 5):
            [echo] = yield np.array([100 * seed + step])
            assert echo == 100 * seed + step, "a lane is answered with its own outputs"
        return seed

    def batches(workers):
        met = []

        def echo(batch):
            met.append(batch.ravel().tolist())
            return batch

        jobs = [partial(count_to, seed) for seed in range(30)]
        ended = side_by_side(SETUP, echo, jobs, workers)
        assert sorted(ended) == list(range(30))
        return met

    alone = batches(workers=1)
    assert alone[:2] == [[0, 100, 200, 300, 400, 500], [600, 700, 800, 900, 1000, 1100]]
    assert alone == batches(workers=2)


def test_a_workers_refusal_arrives_although_its_next_orders_are_unread(monkeypatch):
    monkeypatch.setattr("envs.playing.lanes.LANES", 2)

    def refuse(env):
        raise envs.Refusal(f"refused in {os.getpid()}")

    with pytest.raises(envs.Refusal, match=rf"refused in (?!{os.getpid()}$)"):
        list(side_by_side(SETUP, wobble, [refuse] * 4, num_workers=2))


def test_sampled_actions_follow_the_policy():
    chances = np.array([0.7, 0.1, 0.1, 0.0001, 0.1])
    episodes = envs.play(SETUP, lambda seen: np.log([chances] * len(seen)), range(6), sampled=True)
    actions = np.concatenate([episode.actions for episode in episodes])
    assert np.allclose(np.bincount(actions, minlength=5) / len(actions), chances, atol=0.05)


def test_seed_ranges_do_not_overlap():
    ranges = [range(100_000), envs.VALIDATION_SEEDS, envs.ANCHOR_SEEDS, TRAINING_SEEDS]
    assert all(first.stop <= second.start for first, second in pairwise(ranges))
    seeds = envs.training_seeds(1, 0, 16) + envs.training_seeds(2, 0, 16) + envs.training_seeds(1, 5, 16)
    assert len(set(seeds)) == 48
    assert min(seeds) >= 1_000_000
