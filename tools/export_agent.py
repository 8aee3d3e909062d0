"""Write an agent as one ONNX file, which plays with no torch.

    python tools/export_agent.py pretrained/pong_plain --out pong.onnx

The file's metadata describes its input and outputs. It is written only if ONNX Runtime reproduces the agent.
"""

import copy
import importlib.util
import json
import logging
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # a checkout needs no install

import envs
from envs import Refusal
from envs.files import write_file
from stitch_eval import Agent, Player, load_agent, parse_flags, run_command

PRODUCER = "zero-shot-stitching"
MAX_BYTES = 2**31  # all that one ONNX file can hold
TOLERANCE = 1e-3  # of the largest output


@dataclass
class Args:
    agent: tyro.conf.PositionalMetavarFromFieldName[tyro.conf.Positional[str]]
    """a run directory or agent file"""
    out: str
    """the .onnx file"""
    script: list[str] = field(default_factory=list)
    """code that the agent's layers or environment need; it is run"""


class Outputs(nn.Module):
    """Observations to the controller's outputs."""

    def __init__(self, network: Agent) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).cpu()

    def forward(self, observations: Tensor) -> Tensor:
        return self.network(observations)[0]


def sample_play(agent: Player, count: int = 17) -> np.ndarray:
    """Observations from random play, to check the file on."""
    rng = np.random.default_rng(0)
    observations = []
    with agent.make_env() as env:
        env.reset(seed=envs.VALIDATION_SEEDS[0])
        for _ in range(8 * count):
            observation, _, terminated, truncated, _ = env.step(envs.random_action(env.action_space, rng))
            observations.append(observation)
            if terminated or truncated:
                env.reset()
    return np.array(observations[::8])


def metadata(agent: Player, folder: Path) -> dict[str, str]:
    """`setup` makes the env with this project's `envs`. `preprocessing` is for those who make their own."""
    setup = agent.setup
    preprocessing = setup.preprocessing | {
        "input": "uint8 (batch, frame_stack, size, size, channels), from 0 to 255; the file scales the pixels itself",
        "channels": "grey, by OpenCV's COLOR_RGB2GRAY" if setup.grey else "RGB",
        "stack": "one frame for each action, oldest first; an episode's first frame fills the stack",
        "resize": "to a square, by OpenCV's INTER_AREA",
    }
    if setup.is_atari:
        rows = envs.atari.PLAYFIELDS.get(envs.atari.short_name(setup.env_id)) if setup.crop else None
        preprocessing["rows"] = [rows.start, rows.stop] if rows else "all"
        preprocessing["order"] = "max_pool over an action's last two screens, crop to rows, grey, resize"

    entries = {"setup": json.dumps(setup.stored(folder)), "preprocessing": json.dumps(preprocessing)}
    if agent.origin["controller"] is None:
        return entries | {"output": "the encoder's latents, with an observation's frames end to end"}
    if agent.continuous:
        entries["output"] = "the actions' means, then their log deviations"
    else:
        entries["output"] = "a Q-value for each action" if agent.is_greedy else "a logit for each action"
    return entries | {"actions": "sampled" if agent.sampled else "greedy"}


def convert(agent: Player, example: np.ndarray) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns that torchvision is absent
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, about its own insides
        program = torch.onnx.export(
            Outputs(agent.network).eval(),
            (torch.from_numpy(example),),
            input_names=["observations"],
            output_names=["logits" if agent.origin["controller"] else "latents"],
            dynamic_shapes=({0: "batch"},),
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


def largest_error(content: bytes, agent: Player, observations: np.ndarray) -> float:
    """How far ONNX Runtime is from the agent, as a share of the largest output, at two batch sizes."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    expected = agent.network.policy(observations)
    errors = []
    for count in (1, len(observations)):
        [found] = session.run(None, {"observations": observations[:count]})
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
def export(agent: Player, out: str | Path) -> float:
    """Write the file, and return its largest error under ONNX Runtime."""
    for package in ("onnx", "onnxruntime", "onnxscript"):
        if not importlib.util.find_spec(package):
            raise Refusal(f'exporting needs {package}: pip install ".[export]"')
    path = Path(out).expanduser()
    check_out(path)
    if sum(tensor.nbytes for tensor in agent.network.state_dict().values()) >= MAX_BYTES:
        raise Refusal(f"{agent.name} holds over 2 GiB, the limit of one ONNX file: export a smaller agent")

    observations = sample_play(agent)
    try:
        model = convert(agent, observations[:2])
        for key, value in metadata(agent, path.parent).items():
            model.metadata_props.add(key=key, value=value)
        content = model.SerializeToString()
        error = largest_error(content, agent, observations)
    except Exception as failure:
        cause = str(failure.__cause__ or failure).strip().partition("\n")[0][:200]
        raise Refusal(f"{agent.name} has a layer that ONNX cannot take ({cause}): change that layer") from failure
    if not error <= TOLERANCE:
        cause = f"ONNX Runtime is {error:.2%} off the outputs of {agent.name}, so nothing was written"
        raise Refusal(f"{cause}: look for a layer that is random or keeps a state")
    write_file(path, content)
    return error


def experiment(args: Args) -> None:
    error = export(load_agent(args.agent, args.script, device="cpu"), args.out)
    print(f"Wrote {args.out}, which ONNX Runtime plays to within {error:.0e} of the agent's outputs")


def main(argv: list[str] | None = None) -> None:
    run_command(lambda: experiment(parse_flags(Args, sys.argv[1:] if argv is None else argv, __doc__)))


if __name__ == "__main__":
    main()
