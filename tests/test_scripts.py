"""The scripts repeat one another on purpose. These tests keep the copies the same."""

import ast
import sys
from itertools import combinations

import pytest
from conftest import ROOT

SCRIPTS = ("ppo_carracing", "ppo_atari", "collect_anchors", "stitch_eval")
# What may differ between the two trainers, and between any other two scripts.
PARTICULAR_TO_A_GAME = {
    "Experiment",
    "Network",
    "PPO",
    "Running",
    "PRESETS",
    "RANGES",
    "preset_defaults",
    "make_setup",
    "env_maker",
    "make_encoder",
}
PARTICULAR_TO_A_SCRIPT = {"Args", "Running", "PRESETS", "RANGES", "parse_args", "experiment"}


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
    trainers = second == "ppo_atari"
    shared = ours.keys() & theirs.keys() - (PARTICULAR_TO_A_GAME if trainers else PARTICULAR_TO_A_SCRIPT)
    assert {"Encoder", "RelativeHead", "Agent", "load_torch", "tidy"} <= shared
    assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}
    if trainers:
        del theirs["FAST_BY_GAME"]  # only Atari has several games
        assert list(ours) == list(theirs), "the trainers define the same things in the same order"


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (getattr(node, "module", alias.name).partition(".")[0] for alias in node.names)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_no_project_code_but_envs(script):
    libraries = {"cv2", "gymnasium", "numpy", "torch", "tqdm", "tyro", "wandb", *sys.stdlib_module_names}
    assert set(imports(syntax(script))) - libraries == {"envs"}


def test_envs_knows_nothing_of_torch():
    used = {name for path in (ROOT / "envs").glob("*.py") for name in imports(ast.parse(path.read_text()))}
    assert "gymnasium" in used
    assert not used & {"torch", *SCRIPTS}
