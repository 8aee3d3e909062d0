"""The agents in pretrained/ are what their commands make."""

import importlib
import json
import shlex

import pytest
from conftest import PRETRAINED

COMMANDS = sorted(PRETRAINED.glob("*/command.txt"))
TRAINED = [path.parent for path in COMMANDS if "python ppo_" in path.read_text()]
MAKES_NO_DIFFERENCE = {"script", "code", "run_dir", "num_workers"}


@pytest.mark.parametrize("folder", TRAINED, ids=lambda folder: folder.name)
def test_an_agents_command_gives_the_settings_that_it_was_trained_with(folder):
    _, script, *flags = shlex.split((folder / "command.txt").read_text())
    trainer = importlib.import_module(script.removesuffix(".py"))
    today = vars(trainer.parse_args(flags))
    stored = json.loads((folder / "config.json").read_text())
    names = stored.keys() - MAKES_NO_DIFFERENCE
    assert stored["head"] == "absolute"
    assert 1 in (today["torch_threads"], today["num_workers"]), "or its weights would depend on the cores"
    assert {name: today[name] for name in names} == {name: stored[name] for name in names}
