"""The networks and PPO. test_scripts.py shows that ppo_atari.py has the same definitions."""

import json
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, call, rows, weights

import envs
import ppo_atari
import ppo_carracing as ppo


def test_gae_matches_values_worked_by_hand():
    # Three envs with the same numbers. At the second step, one goes on, one terminates and one is truncated.
    rewards, values, next_values = (
        np.tile(np.c_[column], 3) for column in ([1.0, 2, 3], [10.0, 20, 30], [20.0, 8, 40])
    )
    terminated, truncated = np.zeros((2, 3, 3), bool)
    terminated[1, 1] = truncated[1, 2] = True
    # With gamma 0.5, the errors are 1, -14 (or -18 with no next value) and -7. Each carries back at 0.5 x 0.8.
    expected = [[1 + 0.4 * -16.8, 1 + 0.4 * -18, 1 + 0.4 * -14], [-14 + 0.4 * -7, -18, -14], [-7, -7, -7]]
    outcomes = np.rec.fromarrays([rewards, terminated, truncated], names="reward,terminated,truncated")
    played = ppo.Rollout(None, None, None, torch.tensor(values), torch.tensor(next_values), outcomes)
    assert np.allclose(ppo.gae(played, 0.5, 0.8), expected)


def two_steps(advantages):
    """An agent, and a minibatch on which its ratios are 1.5 and 0.5, and its values 1 where they were 0."""

    def agent(observations):
        return torch.tensor([[0.75, 0.25], [0.75, 0.25]]).log(), torch.tensor([1.0, 1.0])

    old_logprobs, advantages = torch.tensor([0.5, 0.5]).log(), torch.tensor(advantages)
    return agent, ppo.Batch(None, torch.tensor([0, 1]), old_logprobs, torch.zeros(2), advantages, advantages)


def test_the_loss_matches_values_worked_by_hand():
    agent, minibatch = two_steps([2.0, -1.0])
    args = ppo.Args(norm_adv=False, clip_vloss=True, clip_coef=0.2, ent_coef=0.1, vf_coef=0.5)
    loss, _ = ppo.ppo_loss(agent, args, minibatch, None)
    policy = -(1.2 * 2 + 0.8 * -1) / 2  # both ratios are clipped
    value = ((0.2 - 2) ** 2 + (1 + 1) ** 2) / 4  # the worse of the clipped and unclipped errors
    assert loss.item() == pytest.approx(policy + 0.5 * value - 0.1 * 0.562335, abs=1e-5)


@pytest.mark.parametrize("network", ["small", "nature"])
def test_a_rollout_agrees_with_the_whole_network_and_bootstraps_from_the_last_observation(network):
    args = ppo.Args(network=network, frame_stack=3)
    agent, setup = ppo.make_agent(args, 5), ppo.make_setup(args)
    obs = torch.empty((6, 2, *setup.shape), dtype=torch.uint8)
    with envs.VectorEnv(lambda: gym.wrappers.TimeLimit(setup.make(), 4), [1, 2], setup.shape, workers=1) as games:
        _, actions, logprobs, values, next_values, outcomes = ppo.rollout(agent, games, obs)
    logits, expected = agent(obs.flatten(0, 1))  # `nature` encoded only the newest frames
    assert torch.allclose(values.flatten(), expected, atol=1e-4)
    assert torch.allclose(logprobs.flatten(), logits.log_softmax(1)[range(12), actions.flatten()], atol=1e-4)

    env = setup.make()
    env.reset(seed=1)
    last = [env.step(int(action))[0] for action in actions[:4, 0]][-1]
    assert outcomes["truncated"][:, 0].tolist() == [False, False, False, True, False, False]
    assert next_values[3, 0].item() == pytest.approx(agent(torch.from_numpy(last[None]))[1].item(), abs=1e-4)
    assert next_values[3, 0].item() != pytest.approx(values[4, 0].item(), abs=1e-4)
    assert np.array_equal(next_values[:3], values[1:4])


def test_actions_are_drawn_from_the_policy():
    torch.manual_seed(0)
    agent, chances = ppo.make_agent(ppo.Args(), 3), torch.tensor([0.6, 0.3, 0.1])
    agent.controller.actor.weight.data.zero_()
    agent.controller.actor.bias.data = chances.log()
    actions = ppo.act(agent, torch.zeros((2000, 1, 48, 48, 3), dtype=torch.uint8), None)[0]
    assert torch.allclose(actions.bincount() / 2000, chances, atol=0.04)


@pytest.mark.parametrize(("script", "size"), [(ppo, 48), (ppo_atari, 40)])
def test_the_small_encoder_sees_every_pixel(script, size):
    """Strides that do not fit drop the last rows, where CarRacing shows its speed."""
    layers = script.make_encoder(script.Args()).layers
    pixels = torch.randn(8, layers[0].in_channels, size, size, requires_grad=True)
    layers(pixels).square().sum().backward()
    assert pixels.grad.abs().sum(0).min() > 0


def test_the_pooled_encoder_sees_a_sprite_alike_wherever_it_stands():
    frames = torch.zeros(3, 2, 80, 80, 3, dtype=torch.uint8)  # the last is empty
    frames[0, :, 28:34, 28:31] = frames[1, :, 44:50, 36:39] = 200
    here, there, nowhere = ppo_atari.make_encoder(ppo_atari.Args(network="pooled"))(frames)
    assert torch.allclose(here, there, atol=1e-5)
    assert not torch.allclose(here, nowhere, atol=0.1)


def test_moments_move_with_a_sprite_and_keep_its_amount():
    frames = torch.zeros(3, 2, 80, 80, 3, dtype=torch.uint8)
    for index, left in enumerate((24, 36, 48)):
        frames[index, :, 28:34, left : left + 3] = 200
    latents = ppo_atari.make_encoder(ppo_atari.Args(network="moments", size=80))(frames)
    by_x, by_y, amounts = latents.view(3, 32, 3).diff(dim=0).unbind(-1)
    assert by_x.abs().max() > 0.01
    assert torch.allclose(by_x[0], by_x[1], atol=1e-4)
    assert max(by_y.abs().max(), amounts.abs().max()) < 1e-4


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_profiles_are_each_maps_row_sums_and_then_its_column_sums(layout):
    maps = torch.tensor([[[[1.0, 2, 3], [4, 5, 6]], [[0, 0, 7], [0, 0, 0]]]])
    profiles = ppo_atari.Profiles()(maps.contiguous(memory_format=layout))
    assert profiles.tolist() == [[[6, 15, 5, 7, 9], [7, 0, 0, 0, 7]]]


def test_the_atari_encoder_magnifies_the_change_between_frames():
    encoder = ppo_atari.Encoder(torch.nn.Sequential(torch.nn.Flatten()), False, [10.0] * 3, scale=2.0, motion=8)
    older, newest = [12, 10, 0], [10, 10, 255]
    seen = encoder(torch.tensor([older, newest], dtype=torch.uint8).view(1, 2, 1, 1, 3))
    assert seen.flatten().tolist() == [8, 0, (255 - 8 * 255 - 10) / 2, 0, 0, 122.5]


def test_muon_steps_along_the_orthogonalised_gradient():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(8, 4, 2, 2))
    weight.grad = torch.randn(8, 4, 2, 2) * torch.linspace(1, 5, 8)[:, None, None, None]
    ppo.Muon([weight], {"lr": 1.0}).step()
    u, _, vh = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    in_gradients_basis = u.T @ -weight.data.flatten(1) @ vh.T / (0.4 * 16**0.5)
    assert torch.allclose(in_gradients_basis, torch.eye(8), atol=0.35)


def test_muon_takes_a_tall_matrix_in_blocks_of_64_rows():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(128, 400))
    weight.grad = torch.randn(128, 400) * torch.tensor([1, 1000]).repeat_interleave(64)[:, None]
    ppo.Muon([weight], {"lr": 1.0}).step()
    for gradient, step in zip(weight.grad.split(64), weight.data.split(64), strict=True):
        u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
        assert torch.allclose(u.T @ -step @ vh.T / (0.4 * 400**0.5), torch.eye(64), atol=0.35)


@pytest.mark.slow
def test_ppo_learns_to_drive():
    call(ppo, "--total-timesteps", 16384, "--eval-episodes", 4, "--num-workers", 1, "--run-dir", "run")
    metrics = rows("run/metrics.csv")
    returns = [float(row["charts/episodic_return"]) for row in metrics if row["charts/episodic_return"]]
    assert returns[0] < 20
    assert float(metrics[-1]["eval/score"]) > 150


def similarities(latents, anchors, decorrelate=False):
    head = ppo.RelativeHead(*anchors.shape, decorrelate)
    head.load_state_dict({"anchors": anchors})
    return head(latents)


class TestRelativeHead:
    def test_the_anchors_share_is_worked_out_when_they_change_and_not_at_each_step(self, monkeypatch):
        agent = ppo.make_agent(ppo.Args(head="relative", num_anchors=8, decorrelate=True), 5)
        frames = torch.randint(256, (8, 1, 48, 48, 3), dtype=torch.uint8)
        latents = torch.randn(4, 1, 288)
        for change in (
            lambda: ppo.refresh_anchors(agent, frames),
            lambda: agent.head.load_state_dict({"anchors": torch.randn(8, 288)}),
        ):
            change()
            expected = agent.head(latents, agent.head.anchors)
            with monkeypatch.context() as patch:
                patch.setattr(ppo.RelativeHead, "basis_of", None)
                assert torch.allclose(agent.head(latents), expected, atol=1e-6)

    generator = torch.Generator().manual_seed(0)
    latents, anchors = torch.randn(7, 6, generator=generator), torch.randn(40, 6, generator=generator)
    rotation = torch.linalg.qr(torch.randn(6, 6, generator=generator))[0]

    def test_by_hand(self):
        anchors = torch.tensor([[0.0, 0], [2, 0], [0, 20], [2, 20]])  # standardised: the corners (+-1, +-1)
        expected = torch.tensor([[-1.0, 1, -1, 1]]) / 2**0.5
        assert torch.allclose(similarities(torch.tensor([[5.0, 10]]), anchors), expected, atol=1e-4)

    def test_decorrelated_anchors_that_are_alike_share_one_vote(self):
        # Four anchors lie along x and two along y. Each of n that lie on one line gets its cosine over n + 1.
        anchors = torch.tensor([[1.0, 0], [1, 0], [-1, 0], [-1, 0], [0, 1], [0, -1]])
        latent = torch.tensor([[[3 * 2**0.5, 4]]])  # standardised, it points along (0.6, 0.8)
        expected = torch.tensor([[[0.6 / 5, 0.6 / 5, -0.6 / 5, -0.6 / 5, 0.8 / 3, -0.8 / 3]]])
        assert torch.allclose(similarities(latent, anchors, decorrelate=True), expected, atol=1e-4)

    def test_is_unchanged_by_rotating_and_scaling_latents_of_equal_spread(self):
        white = torch.linalg.svd(self.anchors - self.anchors.mean(0), full_matrices=False)[0]
        moved = similarities(3 * self.latents @ self.rotation, 3 * white @ self.rotation)
        assert torch.allclose(moved, similarities(self.latents, white), atol=1e-5)

    def test_standardising_adds_invariance_to_each_units_scale_and_shift(self):
        scale, shift = torch.tensor([1, 2, 0.5, 9, -3, 1]), torch.arange(6)
        moved = similarities(self.latents * scale + shift, self.anchors * scale + shift)
        assert torch.allclose(moved, similarities(self.latents, self.anchors), atol=1e-4)

    def test_standardising_costs_invariance_to_rotation_when_spreads_differ(self):
        latents, anchors = (z * torch.tensor([10, 1, 1, 1, 1, 1]) for z in (self.latents, self.anchors))
        moved = similarities(latents @ self.rotation, anchors @ self.rotation)
        assert (moved - similarities(latents, anchors)).abs().max() > 0.3

    def test_a_dead_unit_changes_nothing(self):
        padded = [torch.nn.functional.pad(z, (0, 1)) for z in (self.latents, self.anchors)]
        assert torch.allclose(similarities(*padded), similarities(self.latents, self.anchors), atol=1e-5)


def test_anchor_latents_are_a_moving_average_in_training_and_fresh_in_the_agent_file(tiny):
    args = ppo.Args(head="relative", num_anchors=16)
    frames = torch.from_numpy(np.load(tiny / "anchors.npz")["frames_0"][:16])
    agent = ppo.make_agent(args, 5)
    agent.head.anchors.fill_(1)
    ppo.refresh_anchors(agent, frames, momentum=0.9)
    assert torch.allclose(agent.head.anchors, 0.9 + 0.1 * agent.encoder(frames)[:, 0], atol=1e-6)
    assert not agent.head.anchors.requires_grad

    agent.load_state_dict(weights(tiny / "green_relative"))
    assert torch.allclose(agent.head.anchors, agent.encoder(frames)[:, 0], atol=1e-5)


@pytest.mark.parametrize(("script", "steps", "skip"), [(ppo, 5e6, 1), (ppo_atari, 1e7, 4)])
def test_the_paper_preset_is_the_papers_protocol_and_flags_override_it(script, steps, skip):
    args = script.parse_args(["--seed", "3", "--preset", "Paper", "--head", "relative", "--anchors", "a.npz"])
    protocol = dict(
        total_timesteps=steps, frame_skip=skip, size=84, frame_stack=4, num_envs=16, num_steps=128, num_minibatches=4,
        update_epochs=4, optimizer="adam", learning_rate=2.5e-4, anneal_lr=True, gamma=0.99, gae_lambda=0.95,
        clip_coef=0.1, clip_vloss=True, ent_coef=0.01, vf_coef=0.5, max_grad_norm=0.5, num_anchors=3136,
        anchor_momentum=0.999, anchor_update="average",
    )  # fmt: skip
    assert {name: getattr(args, name) for name in protocol} == protocol
    encoder, frames = script.make_encoder(args), torch.randint(256, (1, 4, 84, 84, 3), dtype=torch.uint8)
    assert encoder(frames).shape == (1, 4, 3136)
    assert torch.allclose(encoder(frames)[0, 2], encoder.layers(frames[:, 2].permute(0, 3, 1, 2) / 255)[0], atol=1e-5)
    assert script.parse_args(["--gamma", "0.98", "--preset", "paper"]).gamma == 0.98


def test_a_game_has_its_own_fast_defaults_which_yield_to_flags_and_to_the_paper():
    def settings(flags):
        args = ppo_atari.parse_args(flags.split())
        return args.gamma, args.vf_coef

    assert settings("--env-id Pong") == (0.99, 2)
    assert settings("--env-id boxing") == settings("--env-id ALE/Boxing-v5") == (0.9, 8)
    assert settings("--env-id Boxing --gamma 0.99") == (0.99, 8)
    assert settings("--env-id Boxing --head relative --anchors a.npz") == (0.9, 24)
    assert settings("--env-id Boxing --head relative --anchors a.npz --preset paper") == (0.99, 0.5)


@pytest.mark.parametrize(("flags", "count"), [("", 32), ("--env-id Boxing", 16), ("--preset paper", 16)])
def test_only_fast_pong_has_defaults_for_sticky_actions(flags, count):
    assert ppo_atari.parse_args(["--sticky-actions", "0.25", *flags.split()]).num_envs == count


@pytest.mark.parametrize(
    ("flags", "network"),
    [
        ("--env-id pong", "profiles"),
        ("--env-id pong --sticky-actions 0.25", "profiles"),
        ("--env-id pong --network small", "small"),
        ("--env-id pong --preset paper", "nature"),
        ("--env-id Breakout", "profiles"),
        ("--env-id Boxing", "moments"),
        ("--env-id Freeway", "small"),
    ],
)
def test_a_game_may_have_a_network_of_its_own(flags, network):
    assert ppo_atari.parse_args(flags.split()).network == network


@pytest.mark.slow
def test_a_run_writes_its_files(tmp_path):
    call(ppo, *TINY, "--task", "No-Idle", "--eval-every", 16, "--capture-video", "--run-dir", "run/")
    files = {str(path.relative_to(tmp_path / "run")) for path in (tmp_path / "run").rglob("*.*")}
    [script] = (tmp_path / "run").glob("*.py")
    assert files == {
        ".run.lock",
        "agent.pt",
        "config.json",
        "metrics.csv",
        script.name,
        "seen.png",
        "videos/16.gif",
        "videos/32.gif",
    }
    assert script.read_text() == (ROOT / "ppo_carracing.py").read_text()
    assert json.loads((tmp_path / "run/config.json").read_text())["task"] == "no_idle"
    metrics = rows("run/metrics.csv")
    assert [(row["global_step"], row["frames"]) for row in metrics] == [("16", "128"), ("32", "256")]
    assert all(row["eval/score"] and row["charts/SPS"] and row["losses/entropy"] for row in metrics)


@pytest.mark.slow
def test_the_same_seed_gives_the_same_weights_whatever_the_workers_and_logging(tiny):
    call(ppo, *TINY, "--seed", 0, "--num-workers", 2, "--torch-threads", 1, "--eval-every", 16, "--run-dir", "again")
    first, again = weights(tiny / "green"), weights("again")
    assert all(torch.equal(first[name], again[name]) for name in first)


@pytest.mark.slow
def test_a_seed_repeats_with_threads():
    for name in ("first", "again"):
        call(ppo, *TINY, "--num-steps", 128, "--total-timesteps", 512, "--torch-threads", 2, "--run-dir", name)
    torch.testing.assert_close(weights("first"), weights("again"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("cores", "flags", "threads"),
    [
        (4, [], 4),
        (64, [], 8),
        (4, ["--num-workers", "2"], 2),
        (1, ["--num-workers", "2"], 1),
        (1, ["--torch-threads", "3"], 3),
    ],
)
def test_the_update_takes_the_workers_cores(monkeypatch, cores, flags, threads):
    monkeypatch.setattr(envs, "usable_cores", lambda: cores)
    assert ppo.update_threads(ppo.parse_args(flags)) == threads


@pytest.mark.slow
def test_only_the_update_has_threads(monkeypatch):
    seen = set()

    def watch(name, function):
        monkeypatch.setattr(ppo, name, lambda *given: seen.add((name, torch.get_num_threads())) or function(*given))

    for name in ("rollout", "update", "evaluate"):
        watch(name, getattr(ppo, name))
    call(ppo, *TINY, "--torch-threads", 2)
    assert seen == {("rollout", 1), ("update", 2), ("evaluate", 1)}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it asks GNU's OpenMP")
@pytest.mark.parametrize("script", ["ppo_carracing.py", "ppo_atari.py", "ppo_gym.py"])
def test_idle_threads_do_not_spin(script):
    variables = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    command = [sys.executable, ROOT / script, "--help"]
    shown = subprocess.run(command, env=variables | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert "GOMP_SPINCOUNT = '0'" in shown.stderr


@pytest.mark.slow
def test_the_learning_rate_falls_in_a_line_for_every_optimiser(monkeypatch):
    rates, update = [], ppo.update

    def spy(agent, optimizers, *rest):
        rates.extend(optimizer.param_groups[0]["lr"] for optimizer in optimizers)
        return update(agent, optimizers, *rest)

    monkeypatch.setattr(ppo, "update", spy)
    call(ppo, *TINY, "--total-timesteps", 64, "--learning-rate", 0.004)
    assert rates == pytest.approx(np.repeat([0.004, 0.003, 0.002, 0.001], 2))


def test_the_gradient_flows_through_the_anchors():
    """Shifting every latent alike changes nothing, so the last bias gets a gradient only if the anchors stay behind."""
    frames = torch.randint(256, (12, 1, 48, 48, 3), dtype=torch.uint8)
    lengths = {}
    for mode in ("gradient", "rollout", "average"):
        args = ppo.Args(head="relative", num_anchors=8, anchor_update=mode)
        agent = ppo.make_agent(args, 5)
        ppo.refresh_anchors(agent, frames[:8])
        ppo.predict(agent, args, frames[8:], frames[:8])[1].sum().backward()
        lengths[mode] = agent.encoder.layers[4].bias.grad.norm()
    assert lengths["gradient"] < 1e-3 * min(lengths["rollout"], lengths["average"])


def test_under_rollout_the_anchors_latents_hold_through_an_update_and_then_catch_up():
    frames = torch.randint(256, (16, 1, 48, 48, 3), dtype=torch.uint8)
    anchors, observations = frames.chunk(2)
    args = ppo.Args(head="relative", num_anchors=8, anchor_update="rollout")
    agent = ppo.make_agent(args, 5)
    ppo.refresh_anchors(agent, anchors)
    before = agent.head.anchors.clone()
    held = []

    def loss(*arguments):
        held.append(torch.equal(agent.head.anchors, before))
        return ppo.ppo_loss(*arguments)

    batch = ppo.Batch(observations, torch.arange(8) % 5, *torch.randn(4, 8))
    ppo.update(agent, ppo.make_optimizers(agent, args), args, batch, anchors, loss)
    assert held == [True] * args.update_epochs * args.num_minibatches
    assert not torch.allclose(agent.head.anchors, before, atol=1e-3)
    assert torch.allclose(agent.head.anchors, agent.encoder(anchors)[:, -1], atol=1e-5)


def test_learning_sees_scaled_and_clipped_rewards_and_the_score_stays_raw():
    args = ppo.Args(frame_skip=8, off_road_cost=0)
    shaped, raw = ppo.env_maker(args)(), ppo.make_setup(args).make()
    shaped.reset(seed=0)
    raw.reset(seed=0)
    steps = [(shaped.step(3), raw.step(3)[1]) for _ in range(25)]
    rewards = np.array([reward for _, reward in steps])
    assert [step[1] for step, _ in steps] == pytest.approx(np.clip(rewards / 20, -1, 0.2))
    assert rewards.min() < 0 < 4 < rewards.max()
    assert shaped.get_wrapper_attr("episode_returns") == pytest.approx(rewards.sum())


def test_leaving_the_road_costs_the_learner_and_not_the_score():
    charged, free = (ppo.env_maker(ppo.Args(frame_skip=10, off_road_cost=cost))() for cost in (10, 0))
    charged.reset(seed=1)
    free.reset(seed=1)
    differences = [free.step(3)[1] - charged.step(3)[1] for _ in range(16)]
    assert np.count_nonzero(differences) == 1
    assert charged.get_wrapper_attr("episode_returns") == free.get_wrapper_attr("episode_returns")


def test_atari_learns_from_the_sign_of_a_reward():
    env = ppo_atari.env_maker(ppo_atari.Args(env_id="SpaceInvaders"))()
    env.reset(seed=0)
    rewards = [env.step(1)[1] for _ in range(150)]
    assert set(rewards) == {0, 1}
    assert env.get_wrapper_attr("episode_returns") >= 5 * sum(rewards)


@pytest.mark.slow
def test_the_atari_trainer_learns_to_cross_the_freeway():
    flags = ("--env-id", "Freeway", "--frame-skip", 16, "--size", 24, "--no-max-pool", "--num-envs", 4, "--gamma", 0.9)
    call(ppo_atari, *flags, "--total-timesteps", 4096, "--eval-episodes", 1, "--num-workers", 1, "--run-dir", "run")
    assert float(rows("run/metrics.csv")[-1]["eval/score"]) > 5, "random play never crosses"


def step_length(**settings):
    """How far one step of plain gradient descent at a rate of 1 moves the weights."""
    torch.manual_seed(0)
    args = ppo.Args(update_epochs=1, num_minibatches=1, **settings)
    agent = ppo.make_agent(args, 5)
    before = [weight.detach().clone() for weight in agent.parameters()]
    obs = torch.randint(256, (4, 1, 48, 48, 3), dtype=torch.uint8)
    batch = ppo.Batch(obs, torch.arange(4), -torch.ones(4), torch.zeros(4), torch.randn(4), torch.full([4], 50.0))
    ppo.update(agent, [torch.optim.SGD(agent.parameters(), 1)], args, batch, None)
    return torch.cat([(now - old).flatten() for now, old in zip(agent.parameters(), before, strict=True)]).norm().item()


def test_gradients_are_clipped_to_their_limit_and_zero_means_no_limit():
    assert step_length(max_grad_norm=0.5) == pytest.approx(0.5, rel=1e-3)
    assert step_length(max_grad_norm=0) == pytest.approx(step_length(max_grad_norm=1e9))
    assert step_length(max_grad_norm=0) > 10


def test_each_epoch_is_a_new_order_and_each_step_follows_its_own_gradient():
    torch.manual_seed(0)
    args = ppo.Args(update_epochs=2, num_minibatches=2, max_grad_norm=0)
    agent = ppo.make_agent(args, 5)
    seen = []

    def loss(agent, args, minibatch, anchors):
        seen.extend(minibatch.actions.tolist())
        return agent.controller.critic.bias.sum(), {"figure": torch.zeros(())}

    ppo.update(agent, [torch.optim.SGD(agent.parameters(), 1)], args, ppo.Batch(*[torch.arange(16)] * 6), None, loss)
    assert sorted(seen[:16]) == sorted(seen[16:]) == list(range(16))
    assert seen[:16] != seen[16:]
    assert agent.controller.critic.bias.item() == -4


def test_with_a_lambda_of_one_the_critic_learns_the_discounted_return(monkeypatch):
    rollouts, batches, rollout, update = [], [], ppo.rollout, ppo.update
    monkeypatch.setattr(ppo, "rollout", lambda *given: rollouts.append(rollout(*given)) or rollouts[-1])
    monkeypatch.setattr(ppo, "update", lambda *given: batches.append(given[3]) or update(*given))
    call(ppo, *TINY, "--total-timesteps", 16, "--gamma", 0.5, "--gae-lambda", 1)
    [played], [batch] = rollouts, batches
    expected = 0.5 ** np.arange(8) @ played.outcomes["reward"] + 0.5**8 * played.next_values[-1].numpy()
    assert batch.returns[:2].tolist() == pytest.approx(expected, abs=1e-5)


def test_muon_keeps_moving_by_its_momentum():
    weight = torch.nn.Parameter(torch.zeros(4, 4))
    optimizer = ppo.Muon([weight], {"lr": 1.0})
    weight.grad = torch.eye(4)
    optimizer.step()
    first = weight.data.clone()
    weight.grad = torch.zeros(4, 4)
    optimizer.step()
    assert torch.allclose(weight.data, 2 * first, atol=1e-4)
