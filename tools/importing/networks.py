"""Other programs' networks as ordinary agents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import envs
from envs import Refusal
from stitch_eval import Agent, Controller, Encoder, Player

from .tracing import trace

MAX_WIDTH = 16_384
FROM_PYTHON = "build the network in Python, and pass it to import_network"


def action_space(setup: envs.Setup) -> Any:
    with setup.make() as env:
        return env.action_space


def make_player(name: str, setup: envs.Setup, encoder: Encoder, controller: Controller | None, **marks: Any) -> Player:
    origin = {"script": "import_agent", "seed": None, "settings": {"model": name}}
    halves = {"encoder": origin, "controller": origin | marks if controller else None, "anchors": None}
    if controller is None:  # the latents stand in for logits, so that loading the agent still checks its weights
        controller = Controller(nn.Sequential(), nn.Identity(), nn.Identity())
    network = Agent(encoder, nn.Sequential(), nn.Identity(), controller)
    return Player(name, setup, network.eval(), halves, envs.is_continuous(action_space(setup)))


def check_actions(name: str, count: int, setup: envs.Setup) -> None:
    space = action_space(setup)
    wanted = 2 * space.shape[0] if envs.is_continuous(space) else space.n
    if count != wanted:
        raise Refusal(f"{name} has {count} outputs, and {setup.env_id} takes {wanted}: name the game that it plays")


class Normalised(nn.Module):
    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


@torch.no_grad()
def import_network(
    encoder: nn.Module,
    setup: envs.Setup,
    *,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    per_frame: bool = True,
    controller: nn.Module | None = None,
    name: str | None = None,
) -> Player:
    """A frozen copy of any network, as an agent that sees the setup's frames.

    The encoder is given (batch, channels, size, size): pixels from 0 to 1, less `mean`, over `std`. It gets each frame
    apart, or with `per_frame=False` the whole stack as channels, oldest first. A controller takes the flattened latents
    of the whole stack to logits. Without one, the agent is only an encoder.
    """
    if not isinstance(encoder, nn.Module) or not isinstance(controller, nn.Module | None):
        raise Refusal("the encoder and the controller must each be an nn.Module: build it, and load its state_dict")
    name = name or type(encoder).__name__
    frames, size, _, channels = setup.shape
    shape = (channels if per_frame else frames * channels, size, size)
    graph = trace(nn.Sequential(Normalised(mean, std), encoder, nn.Flatten()), shape, name)
    ours = Encoder(nn.Sequential(graph), per_frame, centre=[0.0] * channels, scale=255.0)
    latents = ours(torch.zeros(1, *setup.shape, dtype=torch.uint8)).flatten(1)
    width = latents.shape[1]
    if width > MAX_WIDTH:
        raise Refusal(f"{name} gives {width:,} values for an observation, over the limit of {MAX_WIDTH:,}: pool them")
    if controller is None:
        return make_player(name, setup, ours, None)

    actor = trace(nn.Sequential(controller), [width], type(controller).__name__)
    check_actions(type(controller).__name__, actor(latents).shape[1], setup)
    critic = nn.Linear(width, 1)  # playing and stitching never read it
    for parameter in critic.parameters():
        parameter.zero_()
    return make_player(name, setup, ours, Controller(nn.Sequential(), actor, critic))
