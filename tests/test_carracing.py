"""The CarRacing variations, against Gymnasium's own environment."""

import pickle

import gymnasium as gym
import numpy as np
import pygame
import pytest
from gymnasium.utils.env_checker import check_env

import envs
from envs.carracing.renderer import score_digits
from envs.carracing.track import survey

GAS = 3
LAP_SEED = 8  # a track on which the scripted driver touches every tile


def stock(draw=False):
    env = gym.make("CarRacing-v3", continuous=False, disable_env_checker=True)
    if not draw:  # drawing is 99% of its time, and has no effect on the rest
        env.unwrapped._render = lambda mode: None
    return env


def drive(env, steps, seed=1, speed=70):
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        observation, *_ = env.step(envs.carracing.follow_track(env, speed))
    return observation


def until_the_end(env, choose, seed=1):
    env.reset(seed=seed)
    rewards = []
    while True:
        _, reward, terminated, truncated, info = env.step(choose())
        rewards.append(reward)
        if terminated or truncated:
            return rewards, terminated, info


@pytest.mark.parametrize(
    ("visual", "task"),
    [("green", "standard"), ("multicolor", "slow"), ("red-far", "scrambled"), ("3366cc", "no_idle")],
)
def test_passes_gymnasiums_checker(visual, task):
    check_env(envs.make_carracing(visual, task, size=84, frame_skip=2, frame_stack=3))


def test_a_race_under_way_can_be_pickled_or_made_from_its_spec():
    env = envs.PracticeLaps(envs.make_carracing("red", "scrambled", size=20, frame_skip=3), patience=100)
    expected = drive(env, 10)
    for twin in (pickle.loads(pickle.dumps(env)), gym.make(env.spec)):
        assert np.array_equal(drive(twin, 10), expected)


@pytest.mark.slow
def test_rewards_positions_and_endings_are_gymnasiums_to_the_last_bit():
    ours, theirs, rng, endings = envs.make_carracing(size=16), stock(), np.random.default_rng(0), set()
    # The second episode is unseeded, so the random stream must match too. The last drives off the playfield.
    for seed, randomness, speed in [(3, 0.3, 90), (None, 1.0, 0), (LAP_SEED, 0.0, 95), (4, 0.0, None)]:
        ours.reset(seed=seed)
        theirs.reset(seed=seed)
        done = False
        while not done:
            action = GAS if speed is None else envs.carracing.follow_track(ours, speed)
            action = int(rng.integers(5)) if rng.random() < randomness else action
            outcome = ours.step(action)[1:]
            assert outcome == theirs.step(action)[1:]
            assert tuple(ours.race.hull.position) == tuple(theirs.unwrapped.car.hull.position)
            done = outcome[1] or outcome[2]
        endings.add(outcome[3].get("lap_finished", "time limit"))
    assert endings == {"time limit", True, False}


@pytest.mark.slow
def test_tracks_and_kerbs_are_gymnasiums_to_the_last_bit():
    theirs = stock().unwrapped
    theirs.reset(seed=0)
    rng = np.random.default_rng()
    rng.bit_generator.state = theirs.np_random.bit_generator.state
    for _ in range(60):
        track = survey(rng)
        theirs.reset()
        assert track.centre == theirs.track
        assert np.array_equal([corners for corners, _ in track.polygons], [corners for corners, _ in theirs.road_poly])
        untouched = np.s_[6:-6]  # Gymnasium repaints the tiles that the car starts on
        colours = np.int_([colour for _, colour in theirs.road_poly[untouched]])
        assert np.array_equal([colour for _, colour in track.polygons[untouched]], colours)


def test_the_reference_renderer_is_gymnasiums_pixel_for_pixel():
    ours, theirs = envs.make_carracing(renderer="gymnasium"), stock(draw=True)
    assert np.array_equal(ours.reset(seed=2)[0][0], theirs.reset(seed=2)[0])
    for action in (3, 3, 1, 3, 4, 2):
        (frames, *outcome), (frame, *expected) = ours.step(action), theirs.step(action)
        assert np.array_equal(frames[0], frame)
        assert outcome == expected


@pytest.mark.parametrize(("visual", "size"), [("green", 96), ("blue-far", 96), ("yellow", 84), ("red", 48)])
def test_frames_are_close_to_the_reference_from_the_opening_zoom_on(visual, size):
    ours, theirs = (envs.make_carracing(visual, size=size, frame_skip=9, renderer=r) for r in ("opencv", "gymnasium"))
    errors = [np.abs(ours.reset(seed=5)[0].astype(int) - theirs.reset(seed=5)[0])]
    for _ in range(25):
        action = envs.carracing.follow_track(ours, 60)
        errors.append(np.abs(ours.step(action)[0].astype(int) - theirs.step(action)[0]))
    errors = np.concatenate(errors)
    assert errors.mean(axis=(1, 2, 3)).max() <= 4
    assert errors[:, size * 7 // 8 :].mean() <= 2, "the dashboard"
    assert errors[:, size * 11 // 16 : size * 13 // 16, size * 15 // 32 : size * 17 // 32].mean() <= 10, "the car"


@pytest.mark.parametrize(
    ("visual", "background"),
    [("green", (102, 204, 102)), ("Red", (204, 102, 102)), ("yellow", (230, 230, 102)), ("#3366CC", (51, 102, 204))],
)
def test_the_ground_has_the_visuals_colour(visual, background):
    colours, counts = np.unique(drive(envs.make_carracing(visual), 60).reshape(-1, 3), axis=0, return_counts=True)
    assert tuple(colours[counts.argmax()]) == background


def test_multicolor_cycles_at_each_reset():
    env = envs.make_carracing("multicolor")
    frames = [env.reset(seed=0)[0], *(env.reset()[0] for _ in range(3))]
    assert [frame.mean(axis=(0, 1, 2)).argmax() for frame in frames] == [1, 0, 2, 1]


@pytest.mark.parametrize(("task", "meanings"), [("scrambled", (1, 2, 3, 4, 0)), ("No-Idle", (1, 2, 3, 4))])
def test_tasks_renumber_gymnasiums_actions(task, meanings):
    ours, theirs = envs.make_carracing(task=task, size=16), stock()
    assert ours.action_space.n == len(meanings)
    ours.reset(seed=1)
    theirs.reset(seed=1)
    for action in np.random.default_rng(0).integers(len(meanings), size=100):
        assert ours.step(action)[1] == theirs.step(meanings[action])[1]
    assert tuple(ours.race.hull.position) == tuple(theirs.unwrapped.car.hull.position)


def test_slow_is_long_free_of_frame_costs_and_punishes_speed():
    env = envs.make_carracing(task="slow", size=16, frame_skip=10)
    rewards, terminated, _ = until_the_end(env, lambda: 0)
    assert (len(rewards), terminated) == (300, False)
    assert np.allclose(rewards[1:], 0)

    env = envs.make_carracing(task="slow", size=16)
    rewards, terminated, _ = until_the_end(env, lambda: GAS)
    assert (rewards[-1], terminated) == (-100, True)
    assert 35 < env.race.hull.linearVelocity.length < 36


def test_skipping_sums_rewards_draws_once_and_stacks_oldest_first(monkeypatch):
    skipping, plain = envs.make_carracing(frame_skip=3, frame_stack=2), envs.make_carracing()
    skipping.reset(seed=1)
    plain.reset(seed=1)
    steps, draw, drawn = [plain.step(GAS) for _ in range(6)], skipping.draw, []
    monkeypatch.setattr(skipping, "draw", lambda size: drawn.append(size) or draw(size))
    (_, first, *_), (observation, second, *_) = skipping.step(GAS), skipping.step(GAS)
    assert len(drawn) == 2
    assert first + second == pytest.approx(sum(step[1] for step in steps))
    assert np.array_equal(observation, np.concatenate([steps[2][0], steps[5][0]]))


def test_practice_gives_up_on_a_parked_car_and_bootstraps_a_finished_lap():
    env = envs.PracticeLaps(envs.make_carracing(size=16), patience=100)
    rewards, terminated, _ = until_the_end(env, lambda: 0)
    assert (len(rewards), terminated) == (100, False)
    _, terminated, info = until_the_end(env, lambda: envs.carracing.follow_track(env, 95), LAP_SEED)
    assert (terminated, info) == (False, {"lap_finished": True})


def test_practice_keeps_a_fifth_below_the_speed_limit():
    env = envs.PracticeLaps(envs.make_carracing(task="slow", size=16), patience=100)
    rewards, terminated, _ = until_the_end(env, lambda: GAS)
    assert (rewards[-1], terminated) == (-100, True)
    assert 28 < env.unwrapped.race.hull.linearVelocity.length < 29


@pytest.mark.parametrize("renderer", ["opencv", "gymnasium"])
def test_leaving_the_road_is_charged_once_when_gymnasiums_last_wheel_leaves_it(renderer):
    ours = envs.OffRoadCost(envs.make_carracing(size=16, frame_skip=10, renderer=renderer), cost=20)
    theirs = stock()
    ours.reset(seed=1)
    theirs.reset(seed=1)
    charges = []
    on_road = []
    for _ in range(20):
        reward = sum(theirs.step(GAS)[1] for _ in range(10))
        charges.append(reward - ours.step(GAS)[1])
        on_road.append(any(wheel.tiles for wheel in theirs.unwrapped.car.wheels))
    left = on_road.index(False)
    assert not any(on_road[left : left + 3])
    assert charges[: left + 3] == pytest.approx([0] * left + [20, 0, 0])


@pytest.mark.parametrize(("source", "target"), [("green", "red"), ("red", "blue"), ("blue-far", "yellow-far")])
def test_recolouring_comes_close_to_drawing(source, target):
    before, after = (drive(envs.make_carracing(visual, frame_skip=4), 40) for visual in (source, target))
    assert np.abs(envs.carracing.recolour(before, source, target).astype(int) - after).mean() < 1.5
    assert np.abs(before.astype(int) - after).mean() > 30


@pytest.mark.parametrize("mistake", [{"visual": "purple"}, {"visual": "12345"}, {"task": "fast"}, {"renderer": "gl"}])
def test_unknown_names_are_refused_with_the_known_ones(mistake):
    with pytest.raises(ValueError, match=r"unknown .* use "):
        envs.make_carracing(**mistake)


def test_the_score_is_drawn_after_another_env_has_quit_pygame():
    before, _ = envs.make_carracing().reset(seed=0)
    pygame.quit()  # as closing any of Gymnasium's envs does
    score_digits.cache_clear()
    after, _ = envs.make_carracing().reset(seed=0)
    assert np.array_equal(before, after)
