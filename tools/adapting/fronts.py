"""What all ways of adapting do: put new layers in front of an agent's own."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

import envs
import stitch_eval
from envs import Refusal
from stitch_eval import Encoder, Player


def checked_copy(agent: Player) -> Player:
    """A copy on the CPU, where a fit repeats exactly."""
    if not isinstance(agent, Player):
        raise Refusal(f"the agent is a {type(agent).__name__}: open it with load_agent")
    agent.check_whole()
    return replace(agent, network=copy.deepcopy(agent.network).cpu())


@contextlib.contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Leaves the caller's random numbers and threads as they were."""
    if not 0 <= seed <= 2**32:
        raise Refusal(f"the seed is {seed}: use 0 to {2**32:,}")
    with torch.random.fork_rng(devices=[]), stitch_eval.torch_threads(1), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        yield


def input_stage(agent: Player) -> Encoder:
    """What the agent's encoder does to an observation before its first layer."""
    encoder = agent.network.encoder
    return Encoder(nn.Sequential(), encoder.per_frame, encoder.centre.tolist(), encoder.scale, encoder.motion)


def frames_at_once(agent: Player) -> int:
    return 1 if agent.network.encoder.per_frame else agent.setup.frame_stack


def mark_undrawn(agent: Player) -> None:
    """It keeps the env of its old look, where it must not be scored by mistake."""
    agent.origin["encoder"]["settings"]["undrawn"] = True
    print("No env draws this look, so give the agent your own frames, through agent.setup.as_frame.")


def with_front(agent: Player, front: nn.Sequential, setup: envs.Setup, method: str) -> Player:
    """A copy of the agent, with layers that take its encoder's place in preparing the pixels."""
    network = copy.deepcopy(agent.network)
    encoder = network.encoder  # changed in place, since its class may be a copied trainer's
    encoder.layers = nn.Sequential(OrderedDict(front=front, behind=encoder.layers))  # `rebuild` knows these names
    encoder.centre = torch.full((setup.shape[-1],), 127.5)
    encoder.scale = 63.75  # levels become -2 to 2
    encoder.motion = 1
    origin = copy.deepcopy(agent.origin)
    origin["encoder"]["settings"]["adapted"] = method  # its scores say so
    return replace(agent, name=f"{agent.name} adapted", network=network.eval(), setup=setup, origin=origin)
