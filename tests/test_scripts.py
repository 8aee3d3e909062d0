"""The scripts repeat one another on purpose. These tests keep the copies the same."""

import ast
import re
import sys

import pytest
from conftest import ROOT

TRAINERS = [path.stem for path in sorted(ROOT.glob("ppo_*.py"))]
READERS = ("collect_anchors", "stitch_eval")
SCRIPTS = (*TRAINERS, *READERS)
# The PPO update, the relative head, Muon and Run, with all that they and the command line call.
ALIKE_IN_TRAINERS = (
    *("Rollout", "Batch", "gae", "predict", "ppo_loss", "update", "learning", "loss_under_the_same_noise", "evaluate"),
    *("RelativeHead", "refresh_anchors", "Muon", "make_optimizers"),
    *(
        "Run",
        "FREE_FLAGS",
        "update_threads",
        "identify",
        "agent_file",
        "flags_of_start",
        "flags_of_run",
        "respelled",
        "start_wandb",
    ),
)
# Only ppo_gym.py knows of state. Its PPO passes `states` along, and is otherwise the same.
STATES = r", (mb\.)?states(: Tensor)?|\n    states: Tensor"
ALIKE_IN_GAME_TRAINERS = ("Agent", "Controller", "load_start")
ALIKE_IN_READERS = ("Scaler", "Encoder", "Profiles", "RelativeHead", "Controller", "Agent", "Graph", "build", "rebuild")
# The flags whose defaults and help are tuned for each game.
TUNED = {"preset", "visual", "task", "env_id", "size", "frame_skip", "frame_stack", "network", "decorrelate"}
TUNED |= {"total_timesteps", "gamma", "eval_every", "eval_episodes"}
TUNED |= {"learning_rate", "num_envs", "num_steps", "update_epochs"}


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


@pytest.mark.parametrize(
    ("scripts", "names"),
    [
        (("ppo_atari", "ppo_carracing"), (*ALIKE_IN_TRAINERS, *ALIKE_IN_GAME_TRAINERS)),
        (READERS, ALIKE_IN_READERS),
        (("ppo_gym", "stitch_eval"), ("Controller",)),
        (("ppo_gym", "ppo_atari"), ("moments",)),
    ],
)
def test_the_copies_are_alike(scripts, names):
    first, second = ({name: found[name] for name in names} for found in map(definitions, scripts))
    assert second == first


def test_the_trainers_copies_are_alike_but_for_state():
    copies = map(definitions, TRAINERS)
    first, *others = ({name: re.sub(STATES, "", found[name]) for name in ALIKE_IN_TRAINERS} for found in copies)
    assert all(other == first for other in others)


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
