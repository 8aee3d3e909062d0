"""Mistakes get one clear line, and input as people type it just works."""

import os
import zipfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, call, refusal, start

import collect_anchors
import envs
import ppo_atari
import ppo_carracing
import ppo_gym
import stitch_eval

SCRIPTS = (ppo_carracing, ppo_atari, ppo_gym, collect_anchors, stitch_eval)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        (ppo_carracing, "--visual purple", "use green, red"),
        (ppo_carracing, "--task fast", "use standard, slow"),
        (ppo_carracing, "--num-minibatches 7", "does not divide"),
        (ppo_carracing, "--total-timesteps 10", "at least 1,024"),
        (ppo_carracing, "--anchors a.npz", "add --head relative"),
        (ppo_carracing, "--size 256 --frame-stack 16 --num-envs 1024 --num-steps 4e3 --total-timesteps 1e9", "GiB"),
        (ppo_carracing, "--device cuda:99", "choose cpu"),
        (ppo_carracing, "--head relative", "needs --anchors"),
        (ppo_carracing, "--head relative --anchors nowhere.npz", "no anchor file at nowhere.npz"),
        (ppo_carracing, "--seed 1,2,3", "looks like several"),
        (ppo_carracing, "--run-dir /dev/null/run", "cannot write in /dev/null/run"),
        (ppo_carracing, "--gamma nan", "use 0 to 1"),
        (ppo_carracing, "--size 1e5", "16 to 256"),
        (ppo_carracing, "--size 16", "change --size"),
        (ppo_carracing, "--num-envs 1000 --num-steps 6e4 --total-timesteps 1e9 --size 256", "GiB of memory"),
        (ppo_carracing, "--resume nowhere", "no run to resume in nowhere"),
        (ppo_gym, "--seed 2", "--env-id"),
        (ppo_carracing, "--head relative --anchors .", "is a folder"),
        (ppo_atari, "--env-id Pang", "PongNoFrameskip-v4"),
        (ppo_atari, "--visual no/such/folder", "no/such/folder"),
        (ppo_atari, "--env-id Freeway --visual red", "--background"),
        (ppo_atari, "--sticky-actions 25", "0 to 1"),
        (collect_anchors, "--num-anchors 1e9", "1,000,000"),
        (collect_anchors, "--num-anchors 1e6 --preset paper", "16 GiB"),
        (collect_anchors, "--num-anchors 5000 --size 256 --frame-stack 16", "8 GiB"),
        (collect_anchors, "--sticky-actions 0.5", "no setting sticky-actions"),
        (collect_anchors, "--num-anchors 100 --steps 50", "raise --steps"),
        (collect_anchors, "--visuals green purple", "purple"),
        (collect_anchors, "--env-id pong --drivers scripted", "only CarRacing"),
        (collect_anchors, "--out anchors", ".npz"),
        (stitch_eval, "--episodes 1", "--controllers"),
        (stitch_eval, "--encoders a --num-anchors 3,136", "one number or several"),
        (stitch_eval, "--encoders a --out newdir/", "is a folder"),
        (stitch_eval, "--encoders a --controllers b", "no agent file at b"),
        (stitch_eval, "--encoders a --controllers b --methods magic", "use naive"),
        (stitch_eval, "--encoders a --controllers b --video a.avi", ".gif or .mp4 or .webm"),
        (stitch_eval, "--encoders a --controllers b --first-episode-seed 199999", "anchors and training"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(script, flags, words, tmp_path):
    assert words in refusal(script, *flags.split())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("flags", ["--total-timesteps 1.5", "--lerning-rate 1", "--preset quick"])
def test_what_cannot_be_parsed_is_named(flags, capsys):
    with pytest.raises(SystemExit) as stop:
        call(ppo_carracing, *flags.split())
    assert stop.value.code == 2
    message = capsys.readouterr().err
    assert flags.split()[0] in message
    assert flags.split()[1] in message


@pytest.mark.slow
def test_a_refusal_is_one_line_on_stderr_with_a_failing_status():
    process = start("ppo_carracing.py", "--num-envs", "0")
    out, err = process.communicate()
    assert (process.returncode, out, err.count("\n")) == (1, "", 1)
    assert "--num-envs" in err


def test_a_run_is_refused_only_for_the_memory_that_this_machine_lacks(monkeypatch):
    flags = (*TINY, "--num-steps", 512, "--total-timesteps", 1024, "--size", 256)
    monkeypatch.setattr(envs, "usable_memory", lambda: 2**30)
    assert "there are 1: lower the minibatch" in refusal(ppo_carracing, *flags)
    monkeypatch.setattr(envs, "usable_memory", lambda: 2**40)
    args = ppo_carracing.parse_args(["--num-envs", "1024", "--num-steps", "2048", "--total-timesteps", "1e8"])
    ppo_carracing.check_memory(args, ppo_carracing.make_setup(args), ppo_carracing.make_agent(args, 5))


@pytest.mark.slow
def test_output_that_nobody_reads_ends_with_no_traceback(tiny):
    process = start("stitch_eval.py", "--controllers", tiny / "red", "--episodes", 1, "--max-steps", 2)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_a_list_that_is_given_twice_has_the_items_of_both():
    args = stitch_eval.parse_args(["--encoders", "a", "--methods", "svd", "--encoders=b", "--methods", "Ridge"])
    assert (args.encoders, args.methods) == (["a", "b"], ["svd", "ridge"])


def test_spellings_mean_the_same():
    clean = "--visual red-far --task no_idle --total-timesteps 1000000 --no-anneal-lr --clip-vloss --preset paper"
    typed = "--visual Red_Far --task No-Idle --total-timesteps 1e6 --anneal-lr false --clip-vloss true --preset PAPER"
    swept = (
        "--visual=red-far --task=no_idle --total_timesteps=1000000.0 --anneal_lr=False --clip_vloss=True --preset=paper"
    )
    expected = ppo_carracing.parse_args(clean.split())
    assert (expected.anneal_lr, expected.total_timesteps) == (False, 10**6)
    assert ppo_carracing.parse_args(typed.split()) == expected
    assert ppo_carracing.parse_args([*swept.split(), "--anchors=None", "--num_workers=None"]) == expected

    args = stitch_eval.parse_args(
        ["--encoders=['a b', 'c']", "--controllers", "d,e", "--num_anchors=[16, 1000.0]", "--play_visuals=[]"]
    )
    assert (args.encoders, args.controllers, args.num_anchors, args.play_visuals) == (
        ["a b", "c"],
        ["d", "e"],
        [16, 1000],
        [],
    )


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_names_every_flag(script, capsys):
    with pytest.raises(SystemExit) as stop:
        call(script, "--help")
    text = capsys.readouterr().out
    assert stop.value.code == 0
    found = ("camera", "state", "pad", "coarse")  # in the env, or in a stored run
    flags = [one.name for one in fields(script.Args) if one.name not in found]
    assert all(f"--{name.replace('_', '-')}" in text for name in flags)


def as_agent(path):
    return refusal(stitch_eval, "--encoders", path, "--controllers", path)


def as_anchors(path):
    return refusal(ppo_carracing, *TINY, "--head", "relative", "--anchors", path, "--num-anchors", 8)


def test_truncated_foreign_newer_and_swapped_files(tiny):
    agent, anchors = tiny / "green/agent.pt", tiny / "anchors.npz"
    Path("cut.pt").write_bytes(agent.read_bytes()[:-100])
    Path("cut.npz").write_bytes(anchors.read_bytes()[:5000])
    torch.save({"weight": torch.zeros(3)}, "foreign.pt")
    np.savez("foreign.npz", x=np.zeros(3))
    torch.save(torch.load(agent) | {"format_version": 99}, "newer.pt")
    assert "tools/import_agent.py foreign.pt" in as_agent("foreign.pt")
    for name in ("cut.pt", "foreign.npz"):
        assert f"{name} is not a readable agent file" in as_agent(name)
    for name in ("cut.npz", "foreign.npz"):
        assert f"{name} is not a readable anchor file" in as_anchors(name)
    assert "newer" in as_agent("newer.pt")
    assert "an anchor file, where an agent file belongs" in as_agent(anchors)
    assert "an agent file, where an anchor file belongs" in as_anchors(agent)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pickled_code_is_refused_and_never_runs(tiny):
    torch.save(torch.load(tiny / "green/agent.pt") | {"settings": Trap()}, "trap.pt")
    np.savez("trap.npz", meta=np.array(Trap(), dtype=object))
    assert "pickled code" in as_agent("trap.pt")
    assert "pickled code" in as_anchors("trap.npz")
    assert not Path("sprung").exists()


def test_a_file_past_the_size_limit_is_refused_unopened(monkeypatch):
    monkeypatch.setattr(envs.files, "MAX_FILE_BYTES", 2**20)
    with zipfile.ZipFile("large.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("large/data.pkl", bytes(2**21))
    assert "the limit" in as_agent("large.pt")


def test_a_description_cannot_allocate_more_than_the_file_holds(tiny):
    saved = torch.load(tiny / "green/agent.pt")
    saved["controller"]["actor"]["options"].update(in_features=10**6, out_features=10**6)
    torch.save(saved, "huge.pt")
    assert "size mismatch for controller.actor.weight" in as_agent("huge.pt"), "and not a failed allocation"
