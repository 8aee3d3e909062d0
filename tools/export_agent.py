"""Write an agent as one ONNX file, which plays with no torch.

    python tools/export_agent.py pretrained/pong_plain --out pong.onnx

The file's metadata describes its input and outputs. It is written only if ONNX Runtime reproduces the agent.
"""

import copy
import importlib.util
import json
import logging
import math
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

if __name__ == "__main__":  # a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

import envs
from envs import Refusal, files
from stitch_eval import Agent, Player, load_agent, parse_flags, run_command

from .importing.tracing import traceable

PRODUCER = "zero-shot-stitching"
ONNX_FILE_BYTES = 2**31  # all that one can hold
TOLERANCE = 1e-3  # of the largest output


@dataclass
class Args:
    agent: tyro.conf.PositionalMetavarFromFieldName[tyro.conf.Positional[str]]
    """a run directory or agent file"""
    out: str
    """the .onnx file"""
    script: list[str] = field(default_factory=list)
    """code that the agent's layers or environment need; it is run"""


class DiscreteAction(nn.Module):
    """Logits to the likeliest action, as the env numbers it, or to the positions of a pad's buttons."""

    def __init__(self, space: gym.Space[Any], numbers: np.ndarray) -> None:
        super().__init__()
        self.numbers = nn.Buffer(torch.tensor(numbers))
        self.about = {"type": type(space).__name__, "of_each_logit": self.numbers.tolist()}

    def forward(self, logits: Tensor) -> Tensor:
        return self.numbers[logits.argmax(1)]


class BoxAction(nn.Module):
    """Means and log deviations to the likeliest action, in the env's units, bounds, shape and type."""

    def __init__(self, space: gym.spaces.Box, middle: np.ndarray, radius: np.ndarray) -> None:
        super().__init__()
        self.middle = nn.Buffer(torch.tensor(middle, dtype=torch.float64))
        self.radius = nn.Buffer(torch.tensor(radius, dtype=torch.float64))
        self.low = nn.Buffer(torch.tensor(space.low.ravel(), dtype=torch.float64))
        self.high = nn.Buffer(torch.tensor(space.high.ravel(), dtype=torch.float64))
        self.shape = space.shape
        self.dtype = getattr(torch, str(space.dtype))
        self.about: dict[str, Any] = {"type": "Box", "shape": space.shape}
        for name, values in self.named_buffers():
            self.about[name] = [value if math.isfinite(value) else None for value in values.tolist()]

    def forward(self, outputs: Tensor) -> Tensor:
        means = outputs[:, : len(self.middle)].double()
        action = (self.middle + self.radius * means).maximum(self.low).minimum(self.high)
        return action.reshape(-1, *self.shape).to(self.dtype)


def own_action(setup: envs.Setup, env: Any) -> DiscreteAction | BoxAction:
    """Undoes what `envs` puts between a controller and Gymnasium's env: a task's buttons, or `PlainActions`."""
    space = env.get_wrapper_attr("theirs") if env.has_wrapper_attr("theirs") else env.action_space
    if envs.is_continuous(space):
        return BoxAction(space, env.get_wrapper_attr("middle"), env.get_wrapper_attr("radius"))
    if isinstance(env.action_space, envs.Pad):
        return DiscreteAction(space, env.get_wrapper_attr("combinations"))
    numbers = setup.suite.buttons(setup.task) or range(space.start, space.start + space.n)
    return DiscreteAction(space, np.array(numbers))


class Outputs(nn.Module):
    """Observations, and any state, to the controller's outputs and the env's action, or to an encoder's latents."""

    def __init__(self, network: Agent, action: nn.Module | None) -> None:
        super().__init__()
        self.network = network
        self.action = action

    def forward(self, observations: Tensor, state: Tensor | None = None) -> tuple[Tensor, ...]:
        logits, _ = self.network(observations, state)
        return (logits, self.action(logits)) if self.action else (logits,)


def on_the_cpu(agent: Player) -> Player:
    """A copy to convert and to check against, since a GPU's TF32 is further off than the file may be."""
    network = copy.deepcopy(agent.network).cpu().eval()
    network.load_state_dict(network.state_dict())  # a relative head then works out its basis again
    return replace(agent, network=network)


def sample_play(env: envs.Env, count: int = 17) -> dict[str, np.ndarray]:
    """The file's inputs from random play, to check it on."""
    rng = np.random.default_rng(0)
    observations = []
    env.reset(seed=envs.VALIDATION_SEEDS[0])
    for _ in range(8 * count):
        observation, _, terminated, truncated, _ = env.step(envs.random_action(env.action_space, rng))
        observations.append(observation)
        if terminated or truncated:
            env.reset()
    return dict(zip(("observations", "state"), envs.batched(observations[::8]), strict=False))


def preprocessing(setup: envs.Setup, env: envs.Env) -> dict[str, Any]:
    """For those who make their own observations. An env may do more than resize its picture, and then says so."""
    about: dict[str, Any] = setup.preprocessing | {
        "grey": bool(setup.grey),
        "input": "uint8 (batch, frame_stack, size, size, channels), from 0 to 255; the file scales the pixels itself",
        "channels": "grey, by OpenCV's COLOR_RGB2GRAY" if setup.grey else "RGB",
        "stack": "one frame for each action, oldest first; an episode's first frame fills the stack",
        "resize": "to a square, by OpenCV's INTER_AREA",
        "order": "resize",
    }
    if setup.state:
        about["state"] = "float32 (batch, numbers), unscaled: setup's state parts end to end, with each choice one-hot"
    about |= env.metadata.get("preprocessing", {})
    if setup.needs_screen:
        about["order"] = f"{setup.change}, {about['order']}"
    elif setup.change:
        about["order"] += f", {setup.change}"
    if setup.grey and "grey" not in about["order"]:
        about["order"] += ", grey"
    return about


def metadata(agent: Player, env: envs.Env, action: DiscreteAction | BoxAction | None, folder: Path) -> dict[str, str]:
    """`setup` makes the env with this project's `envs`."""
    setup = agent.setup
    entries = {"setup": json.dumps(setup.stored(folder)), "preprocessing": json.dumps(preprocessing(setup, env))}
    if action is None:
        return entries | {"output": "the encoder's latents, with an observation's frames end to end"}
    if agent.continuous:
        entries["output"] = "the actions' means, then their log deviations"
    else:
        entries["output"] = "a Q-value for each action" if agent.is_greedy else "a logit for each action"
    return entries | {"actions": "sampled" if agent.sampled else "greedy", "action_space": json.dumps(action.about)}


def convert(outputs: Outputs, example: dict[str, np.ndarray]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    program = torch.onnx.export(
        outputs.eval(),
        tuple(torch.from_numpy(batch[:2]) for batch in example.values()),
        input_names=list(example),
        output_names=["logits", "action"] if outputs.action else ["latents"],
        dynamic_shapes=({0: "batch"}, {0: torch.export.Dim.DYNAMIC})[: len(example)],
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    model.producer_name = PRODUCER
    model.producer_version = ""
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # the exporter's notes name files on this machine
    return model


def largest_error(content: bytes, agent: Player, inputs: dict[str, np.ndarray]) -> float:
    """How far ONNX Runtime is from the agent, as a share of the largest output, at two batch sizes."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    expected = agent.network.policy(*inputs.values())
    errors = []
    for count in (1, len(expected)):
        found = session.run(None, {name: batch[:count] for name, batch in inputs.items()})[0]
        errors.append(np.abs(found - expected[:count]).max())
    return float(np.max(errors) / (np.abs(expected).max() + 1e-12))


def check_out(path: Path) -> None:
    import onnx

    if path.suffix.lower() != ".onnx":
        raise Refusal(f"--out {path} must end in .onnx")
    if not path.exists():
        return
    try:
        producer = onnx.load_model_from_string(path.read_bytes()).producer_name
    except Exception:
        producer = None
    if producer != PRODUCER:
        raise Refusal(f"{path} exists, and is not an exported agent: move it, or choose another --out")


@torch.no_grad()
@traceable()
def export(agent: Player, out: str | Path) -> float:
    """Write the file, and return its largest error under ONNX Runtime."""
    for package in ("onnx", "onnxruntime", "onnxscript"):
        if not importlib.util.find_spec(package):
            raise Refusal(f'exporting needs {package}: pip install ".[export]"')
    path = Path(out).expanduser()
    check_out(path)
    if sum(tensor.nbytes for tensor in agent.network.state_dict().values()) >= ONNX_FILE_BYTES:
        raise Refusal(f"{agent.name} holds over 2 GiB, the limit of one ONNX file: export a smaller agent")

    agent = on_the_cpu(agent)
    with agent.make_env() as env:
        inputs = sample_play(env)
        action = own_action(agent.setup, env) if agent.origin["controller"] else None
        entries = metadata(agent, env, action, path.parent)
    try:
        model = convert(Outputs(agent.network, action), inputs)
        for key, value in entries.items():
            model.metadata_props.add(key=key, value=value)
        content = model.SerializeToString()
        error = largest_error(content, agent, inputs)
    except Exception as failure:
        cause = str(failure.__cause__ or failure).strip().partition("\n")[0][:200]
        raise Refusal(f"{agent.name} has a layer that ONNX cannot take ({cause}): change that layer") from failure
    if not error <= TOLERANCE:
        cause = f"ONNX Runtime is {error:.2%} off the outputs of {agent.name}, so nothing was written"
        raise Refusal(f"{cause}: look for a layer that is random or keeps a state")
    with files.lock(path):
        if path.exists() and path.read_bytes() != content:
            raise Refusal(f"exporting would write over another export at {path}: delete it, or choose another --out")
        files.write_file(path, content)
    return error


def experiment(args: Args) -> None:
    error = export(load_agent(args.agent, args.script, device="cpu"), args.out)
    print(f"Wrote {args.out}, which ONNX Runtime plays to within {error:.0e} of the agent's outputs")


def main(argv: list[str] | None = None) -> None:
    run_command(lambda: experiment(parse_flags(Args, sys.argv[1:] if argv is None else argv, __doc__)))


if __name__ == "__main__":
    main()
