"""Atari backgrounds and preprocessing, against the raw emulator."""

import pickle

import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv

import envs
from envs.atari import game_id, is_game
from envs.atari.backgrounds import colours_shown

# Palette indices, which the code under test is never told.
BACKGROUND_INDICES = {"Pong": (34, 228), "Boxing": (214,), "Breakout": (0,)}


def raw(game):
    return gym.make(f"{game}NoFrameskip-v4")


def backgrounds(visual, steps=3, seed=0):
    """What shows at one spot of Pong's background, frame after frame."""
    env = envs.NaturalBackground(raw("Pong"), visual)
    return [env.reset(seed=seed)[0][60, 50].tolist()] + [env.step(0)[0][60, 50].tolist() for _ in range(steps)]


@pytest.mark.parametrize("game", BACKGROUND_INDICES)
@pytest.mark.slow
def test_exactly_the_background_changes_on_every_frame(game):
    ours, theirs, rng = envs.NaturalBackground(raw(game), "#10E0F0"), raw(game), np.random.default_rng(0)
    for seed in (0, None):
        frame, original = ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0]
        for action in rng.integers(4, size=250):
            is_background = np.isin(theirs.unwrapped.ale.getScreen(), BACKGROUND_INDICES[game])
            assert 0.3 < is_background.mean() < 1
            assert np.array_equal(frame, np.where(is_background[..., None], (16, 224, 240), original))
            frame, original = ours.step(action)[0], theirs.step(action)[0]


def test_noise_changes_each_frame_and_follows_the_seed():
    noise = backgrounds("noise")
    assert len({tuple(colour) for colour in noise}) == 4
    assert noise == backgrounds("Noise")


def test_images_are_shown_in_rgb_one_to_an_episode(tmp_path):
    (tmp_path / "photos").mkdir()
    cv2.imwrite("photos/a.png", np.full((30, 50, 3), (1, 2, 200), np.uint8))
    cv2.imwrite("photos/b.PNG", np.full((500, 400), 77, np.uint8))
    (tmp_path / "photos/notes.txt").write_text("not an image")
    env = envs.NaturalBackground(raw("Pong"), "photos/")
    env.reset(seed=0)
    episodes = {(tuple(env.reset()[0][60, 50]), tuple(env.step(0)[0][60, 50])) for _ in range(12)}
    assert episodes == {((200, 2, 1),) * 2, ((77, 77, 77),) * 2}


def test_video_plays_in_order_and_loops():
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 30, (64, 64))
    for level in range(4):
        writer.write(np.full((64, 64, 3), 60 * level, np.uint8))
    writer.release()
    levels = [round(colour[0] / 60) for colour in backgrounds("clip.avi", steps=7)]
    assert levels == [(levels[0] + step) % 4 for step in range(8)]


@pytest.mark.parametrize("name", ["broken.png", "broken.mp4"])
def test_an_unreadable_file_is_named(tmp_path, name):
    cv2.imwrite("fine.png", np.zeros((8, 8, 3), np.uint8))
    (tmp_path / name).write_text("no picture here")
    with pytest.raises(envs.Refusal, match=name):
        envs.make_atari("Pong", str(tmp_path))


@pytest.mark.slow
def test_another_game_needs_its_background_colour_for_any_visual_but_plain():
    plain = envs.make_atari("SpaceInvadersNoFrameskip-v4").reset(seed=0)[0]
    assert np.median(plain, axis=(0, 1, 2)).tolist() == [0, 0, 0]
    for wrong in (None, "ffffff"):
        with pytest.raises(envs.Refusal, match="--background 000000"):
            envs.make_atari("SpaceInvadersNoFrameskip-v4", "red", background=wrong)
    red = envs.make_atari("space_invaders", "red", background="000000").reset(seed=0)[0]
    assert np.median(red, axis=(0, 1, 2)).tolist() == [255, 0, 0]


def test_a_colour_that_pong_does_not_show_is_refused_with_the_one_that_it_does():
    with pytest.raises(envs.Refusal, match="--background 904811"):  # 144, 72, 17
        envs.make_atari("Pong", "green", background="000000")


def test_a_game_with_only_a_v5_id_is_neither_skipped_twice_nor_sticky():
    env = envs.Setup("frogger", "plain", frame_skip=4).make()
    env.reset(seed=0)
    before = env.ale.getEpisodeFrameNumber()
    env.step(0)
    assert env.ale.getEpisodeFrameNumber() - before == 4
    assert env.ale.getFloat("repeat_action_probability") == 0
    with pytest.raises(envs.Refusal, match="such as ALE/Frogger-v5"):
        envs.make_atari("Froger")


@pytest.mark.parametrize("max_pool", [False, True])
def test_steps_match_the_raw_emulator_and_v5_is_not_skipped_twice(max_pool):
    ours = envs.make_atari("ALE/Pong-v5", size=40, frame_stack=2, crop=True, max_pool=max_pool, noop_max=0)
    theirs, total = raw("Pong"), 0
    ours.reset(seed=0)
    theirs.reset(seed=0)
    for action in [0] * 4 + [1] * 4:  # the serve
        theirs.step(action)
    for action in np.random.default_rng(0).integers(6, size=150):
        observation, reward, *_ = ours.step(action)
        screens, rewards = zip(*(theirs.step(action)[:2] for _ in range(4)), strict=True)
        screen = np.maximum(*screens[2:]) if max_pool else screens[3]
        assert np.abs(observation[-1] - screen[34:194].reshape(40, 4, 40, 4, 3).mean(axis=(1, 3))).max() <= 1
        assert reward == sum(rewards)
        total += reward
    assert total < 0


@pytest.mark.parametrize("game", BACKGROUND_INDICES)
@pytest.mark.parametrize("size", [84, 250])
@pytest.mark.slow
def test_a_frame_is_the_whole_screen_shrunk_however_little_of_it_changed(game, size):
    env = envs.make_atari(game, "red", size=size, frame_stack=2)
    for seed in (0, None):
        last = env.reset(seed=seed)[0][-1].copy()
        for action in np.random.default_rng(0).integers(4, size=150):
            (older, newest), *_, info = env.step(action)
            assert np.array_equal(older, last)
            if not info["life_lost"]:  # or the serve has moved the screen on
                assert np.array_equal(newest, cv2.resize(env.render(), (size, size), interpolation=cv2.INTER_AREA))
            last = newest.copy()


def test_lives_end_training_episodes_but_the_score_is_the_whole_games():
    env = envs.EpisodicLife(gym.wrappers.RecordEpisodeStatistics(envs.make_atari("Breakout", size=16)))
    env.reset(seed=0)
    rng, lives, total, info = np.random.default_rng(0), [], 0, {}
    for _ in range(2000):
        _, reward, terminated, _, info = env.step(rng.choice([0, 2, 3]))  # never fires: the serve must
        total += reward
        if terminated:
            lives.append(env.unwrapped.ale.lives())
            if "episode" in info:
                break
            env.reset()
    assert lives == [4, 3, 2, 1, 0]
    assert info["episode"]["r"] == total


@pytest.mark.parametrize("game", BACKGROUND_INDICES)
@pytest.mark.slow
def test_a_used_game_starts_under_a_seed_as_a_freshly_loaded_one_does(game):
    used = envs.make_atari(game).unwrapped
    rng = np.random.default_rng(0)
    for seed in (5, 6):
        fresh = raw(game).unwrapped
        assert np.array_equal(used.reset(seed=seed)[0], fresh.reset(seed=seed)[0])
        assert used.np_random.random() == fresh.np_random.random()
        for action in rng.integers(used.action_space.n, size=1500):
            ours, theirs = used.step(action), fresh.step(action)
            assert np.array_equal(ours[0], theirs[0])
            assert ours[1:4] == theirs[1:4]
            assert ours[4]["episode_frame_number"] == theirs[4]["episode_frame_number"]


@pytest.mark.slow
def test_sticky_actions_make_seeds_differ():
    def ending(seed, sticky_actions):
        env = envs.make_atari("Pong", sticky_actions=sticky_actions, noop_max=0)
        env.reset(seed=seed)
        return np.array([env.step(2 + step % 2)[0][-1] for step in range(40)])

    assert np.array_equal(ending(1, 0), ending(2, 0))
    assert not np.array_equal(ending(1, 0.25), ending(2, 0.25))


def test_a_game_is_truncated_at_its_cap():
    env = envs.make_atari("Pong", noop_max=0, max_frames=48)
    env.reset(seed=0)
    assert [env.step(0)[2:4] for _ in range(10)] == [(False, False)] * 9 + [(False, True)]


@pytest.mark.parametrize("grey", [False, True])
def test_gymnasiums_preprocessing_sees_the_new_background(grey):
    def frame(env):
        env = gym.wrappers.AtariPreprocessing(env, noop_max=0, grayscale_obs=grey)
        env.reset(seed=0)
        return [env.step(0)[0] for _ in range(3)][-1]

    ours, theirs = frame(envs.NaturalBackground(raw("Pong"), "green")), frame(raw("Pong"))
    assert ours[40, 30].tolist() == (150 if grey else [0, 255, 0])
    assert np.array_equal(ours[-3:], theirs[-3:]), "the wall"


def test_a_frame_that_turns_grey_last_is_cleanrl_s():
    setup = envs.Setup("Boxing", "plain", frame_skip=4, max_pool=True, noop_max=0, grey="last")
    ours = setup.make()
    second_view = setup.add_camera_to(ours)
    theirs = gym.wrappers.ResizeObservation(MaxAndSkipEnv(raw("Boxing")), (84, 84))
    ours.reset(seed=0)
    theirs.reset(seed=0)
    theirs.step(0)  # the serve
    theirs.step(1)
    for action in np.random.default_rng(0).integers(18, size=30):
        expected = cv2.cvtColor(theirs.step(action)[0], cv2.COLOR_RGB2GRAY)
        assert np.array_equal(ours.step(action)[0][-1, ..., 0], expected)
        assert np.array_equal(second_view.observation[-1, ..., 0], expected)
    assert setup.view != setup.under(grey=True).view


def test_a_background_over_preprocessed_frames_is_refused():
    with pytest.raises(envs.Refusal, match="under the other wrappers"):
        envs.NaturalBackground(gym.wrappers.AtariPreprocessing(raw("Pong")), "green")


def test_the_colours_that_a_game_shows_are_the_same_in_every_process():
    assert colours_shown.__wrapped__("pitfall") == colours_shown.__wrapped__("pitfall")


def test_a_flickering_game_shows_its_rocks_and_its_ship_by_default():
    def ship_and_rocks(**options):
        env = envs.make_atari("Asteroids", size=160, frame_stack=1, noop_max=0, **options)
        env.reset(seed=0)
        frame = [env.step(0)[0] for _ in range(5)][-1][0, 15:]
        ship = frame[55:75, 75:95].any()
        frame[55:75, 75:95] = 0
        return ship, frame.any()

    assert ship_and_rocks() == (True, True)
    assert sum(ship_and_rocks(max_pool=False)) == 1
    assert not envs.needs_max_pool("ALE/Pong-v5")


def test_other_spellings_of_a_game_lead_to_that_game():
    assert game_id("BreakoutDeterministic-v4") == "BreakoutNoFrameskip-v4"
    with pytest.raises(envs.Refusal, match="such as BreakoutNoFrameskip-v4"):
        game_id("GymV21/Breakout-ramDeterministic-v4")


def test_other_envs_are_not_taken_for_games(monkeypatch):
    monkeypatch.setitem(gym.registry, "Surround-v0", gym.envs.registration.EnvSpec("Surround-v0", "mine:Surround"))
    assert all(map(is_game, ["pong", "ALE/Surround-v5", "Space Invaders"]))
    assert not any(map(is_game, ["Surround-v0", "Blackjack-v1", "my_game:Pong-v0"]))


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_a_game_passes_gymnasiums_checker():
    check_env(envs.make_atari("Pong", "noise", size=16))


@pytest.mark.slow
def test_a_game_under_way_can_be_pickled_or_made_from_its_spec():
    env = envs.EpisodicLife(envs.make_atari("Pong", "noise", size=20, crop=True, sticky_actions=0.5, grey=True))

    def frames(env):
        return [env.reset(seed=3)[0], *(env.step(2 + step % 2)[0] for step in range(20))]

    expected = frames(env)
    for twin in (pickle.loads(pickle.dumps(env)), gym.make(env.spec)):
        assert np.array_equal(frames(twin), expected)
