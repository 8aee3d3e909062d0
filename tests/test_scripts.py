"""The scripts repeat one another on purpose. These tests keep the copies the same."""

import ast
import sys
from itertools import combinations

import pytest
from conftest import ROOT

from envs.files.fingerprints import MARKED_LINE

TRAINERS = [path.stem for path in sorted(ROOT.glob("ppo_*.py"))]
SCRIPTS = (*TRAINERS, "collect_anchors", "stitch_eval")
# What may differ between any two scripts, and besides that between two trainers.
PARTICULAR_TO_A_SCRIPT = {"Args", "RANGES", "parse_args", "experiment"}
PARTICULAR_TO_A_GAME = {"PAPER", "preset_defaults", "make_setup", "env_maker", "make_encoder", "make_agent"}
# ppo_gym.py alone has continuous actions, and scales any env's rewards.
PARTICULAR_TO_GYM = {"sample", "logprobs_and_entropy", "act", "rollout", "train", "agent_file"}
# The flags whose defaults and help are tuned for each game.
TUNED = {"preset", "visual", "task", "env_id", "size", "frame_skip", "frame_stack", "network", "decorrelate"}
TUNED |= {"total_timesteps", "gamma", "eval_every", "eval_episodes"}


def syntax(script):
    return ast.parse((ROOT / f"{script}.py").read_text())


def definitions(script):
    found = {}
    for node in syntax(script).body:
        match node:
            case (
                ast.FunctionDef(name)
                | ast.ClassDef(name)
                | ast.Assign([ast.Name(name)])
                | ast.AnnAssign(ast.Name(name))
            ):
                found[name] = ast.unparse(node)
    return found


@pytest.mark.parametrize(("first", "second"), list(combinations(SCRIPTS, 2)))
def test_shared_definitions_are_identical(first, second):
    ours, theirs = definitions(first), definitions(second)
    shared = ours.keys() & theirs.keys() - PARTICULAR_TO_A_SCRIPT - PARTICULAR_TO_A_GAME
    if "ppo_gym" in (first, second):
        shared -= PARTICULAR_TO_GYM
    assert {"Encoder", "RelativeHead", "Agent", "load_torch", "upgrade", "parse_flags"} <= shared
    assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}


def test_the_two_game_trainers_define_the_same_things_in_the_same_order():
    atari, carracing = definitions("ppo_atari"), definitions("ppo_carracing")
    del atari["PROFILES"], atari["FAST_BY_GAME"], atari["STICKY_PONG"], atari["Profiles"]
    assert list(atari) == list(carracing)
    assert all(atari[name] == carracing[name] for name in ("parse_args", "experiment"))


def flags(script):
    """Each flag's declaration and help."""
    [body] = [node.body for node in syntax(script).body if getattr(node, "name", "") == "Args"]
    return {
        flag.target.id: (ast.unparse(flag), text.value.value) for flag, text in zip(body[::2], body[1::2], strict=True)
    }


def test_the_game_trainers_flags_do_not_drift_apart():
    atari, carracing = flags("ppo_atari"), flags("ppo_carracing")
    assert atari.keys() - carracing.keys() == {
        *("env_id", "background", "sticky_actions", "noop_max", "crop", "max_pool", "motion")
    }
    assert carracing.keys() - atari.keys() == {
        *("task", "renderer", "patience", "off_road_cost", "reward_scale", "reward_floor", "reward_ceiling")
    }
    shared = atari.keys() & carracing.keys() - TUNED
    assert {name: atari[name] for name in shared} == {name: carracing[name] for name in shared}


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_experiment_is_the_last_thing_above_the_marked_line_and_no_suite_is_named(script):
    source = (ROOT / f"{script}.py").read_text()
    above, _ = source.split(MARKED_LINE)
    assert ast.parse(above).body[-1].name == "experiment"
    assert "is_atari" not in source


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (getattr(node, "module", alias.name).partition(".")[0] for alias in node.names)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_no_project_code_but_envs(script):
    libraries = {"gymnasium", "numpy", "torch", "tqdm", "tyro", "wandb", *sys.stdlib_module_names}
    assert set(imports(syntax(script))) - libraries == {"envs"}


def test_envs_knows_nothing_of_torch():
    used = {name for path in (ROOT / "envs").rglob("*.py") for name in imports(ast.parse(path.read_text()))}
    assert "gymnasium" in used
    assert not used & {"torch", *SCRIPTS}
