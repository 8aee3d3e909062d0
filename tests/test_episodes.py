"""Vectorisation, whole episodes and video."""

from itertools import pairwise

import cv2
import gymnasium as gym
import numpy as np
import pytest

import envs

SETUP = envs.Setup("CarRacing-v3", "green", size=24, frame_skip=8, frame_stack=2)


def wobble(observations):
    """A policy that depends on what it sees."""
    return np.cos(observations.sum(axis=(1, 2, 3, 4))[:, None] * np.arange(1, 6))


@pytest.mark.parametrize("workers", [1, 3])
def test_the_vector_env_matches_gymnasiums_in_same_step_mode(workers):
    setup = SETUP

    def make_env():
        return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(setup.make(), 4))

    theirs = gym.vector.SyncVectorEnv([make_env] * 4, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    with envs.VectorEnv(make_env, [7, 8, 9, 10], SETUP.shape, workers) as ours:
        assert np.array_equal(ours.observations, theirs.reset(seed=7)[0])
        for step, actions in enumerate(np.random.default_rng(0).integers(5, size=(9, 4)), 1):
            outcomes, (observations, rewards, _, truncated, info) = ours.step(actions), theirs.step(actions)
            assert np.array_equal(ours.observations, observations)
            assert np.allclose(outcomes["reward"], rewards)
            assert outcomes["truncated"].tolist() == truncated.tolist() == [step % 4 == 0] * 4
            assert outcomes["length"].tolist() == (4 * truncated).tolist()
            if truncated.all():
                assert np.array_equal(ours.last_observations, np.stack(info["final_obs"]))
                assert np.allclose(outcomes["score"], info["final_info"]["episode"]["r"])
    assert [process.poll() is not None for process in ours.processes] == [True] * (workers - 1)


def test_a_dead_worker_is_reported():
    with envs.VectorEnv(SETUP.make, [1, 2], SETUP.shape, workers=2) as games:
        games.processes[0].kill()
        games.processes[0].wait()
        with pytest.raises(envs.Refusal, match="worker died"):
            games.step(np.zeros(2))


@pytest.mark.parametrize("game", ["CarRacing", "Breakout"])
def test_an_episode_does_not_depend_on_how_many_run_at_once(game):
    setup = envs.Setup(game, "green", size=24, frame_skip=4, sticky_actions=0.25)

    def played(batch):
        episodes = envs.play(setup, lambda seen: wobble(seen)[:, :4], range(3), sampled=True, max_steps=60, batch=batch)
        return sorted(episodes, key=lambda episode: episode.seed)

    alone = played(batch=1)
    assert alone == played(batch=3)
    assert len({tuple(episode.actions) for episode in alone}) == 3
    assert all(episode.capped and len(episode.actions) == 60 for episode in alone)


def test_sampled_actions_follow_the_policy():
    chances = np.array([0.7, 0.1, 0.1, 0.0001, 0.1])
    episodes = envs.play(SETUP, lambda seen: np.log([chances] * len(seen)), range(6), sampled=True)
    actions = np.concatenate([episode.actions for episode in episodes])
    assert np.allclose(np.bincount(actions, minlength=5) / len(actions), chances, atol=0.05)


def test_seed_ranges_do_not_overlap():
    ranges = [envs.REPORTED_SEEDS, envs.VALIDATION_SEEDS, envs.ANCHOR_SEEDS, envs.TRAINING_SEEDS]
    assert all(first.stop <= second.start for first, second in pairwise(ranges))
    seeds = envs.training_seeds(1, 0, 16) + envs.training_seeds(2, 0, 16) + envs.training_seeds(1, 5, 16)
    assert len(set(seeds)) == 48
    assert min(seeds) >= 1_000_000


@pytest.mark.parametrize("name", ["race.gif", "race.webm"])
def test_a_video_shows_each_panel_in_its_own_colours(tmp_path, name):
    red = envs.Setup("CarRacing-v3", "red", size=24, frame_skip=8)
    long, short = envs.Episode(1, actions=[3] * 9), envs.Episode(1, actions=[3] * 7)
    envs.write_video(tmp_path / name, [[("green", SETUP, long), ("red", red, short)]])
    video, frames = cv2.VideoCapture(name), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    assert len(frames) == 9
    assert [half.mean(axis=(0, 1)).argmax() for half in np.hsplit(frames[-1], 2)] == [1, 0]
