"""Any network as a Graph, which opens without the code that defined it."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from envs import Refusal
from stitch_eval import Graph


@contextlib.contextmanager
def traceable() -> Iterator[None]:
    """Full precision on the CPU, and settings that torch.export can run under. The caller's are put back."""
    backends: Any = torch.backends
    on_cpu = (backends.mkldnn.matmul, backends.mkldnn.conv)
    on_gpu = (backends.cudnn.conv, backends.cudnn.rnn)
    before = [(part, part.fp32_precision) for part in (backends.cudnn, *on_gpu, *on_cpu)]
    try:
        for part in on_cpu:
            part.fp32_precision = "ieee"
        for part in on_gpu:
            part.fp32_precision = "tf32"
        try:
            _ = backends.cudnn.allow_tf32  # torch.export reads this older switch, which raises unless the two agree
        except RuntimeError:
            for part in on_gpu:
                part.fp32_precision = "ieee"
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, about its own insides
            yield
    finally:
        for part, precision in before:
            part.fp32_precision = precision


def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float) -> Any:
    """torch's own operator trusts its arguments' sizes, so an agent file may not name it."""
    gain = (variance + eps).rsqrt()
    if weight is not None:
        gain = gain * weight
    shift = -mean * gain
    if bias is not None:
        shift = shift + bias
    shape = [-1] + [1] * (x.ndim - 2)
    return x * gain.view(shape) + shift.view(shape), x.new_zeros(0), x.new_zeros(0)


def operators_of(module: nn.Module, example: Tensor) -> fx.GraphModule:
    """The module's forward for any batch size, broken down until it meets operators that a Graph takes."""
    table: Any = torch.export.default_decompositions()
    for function in list(table):
        if function.overloadpacket.__name__ in Graph.OPERATORS:
            table.pop(function)
    table[torch.ops.aten._native_batch_norm_legit_no_training.default] = batch_norm
    program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    return program.run_decompositions(table).module(check_guards=False)


def as_graph(traced: fx.GraphModule, example: Tensor) -> Graph:
    """What does not depend on the input is computed now, and stored with the weights."""
    run = fx.Interpreter(traced, garbage_collect_values=False)
    run.run(example)
    first, *nodes = sorted(traced.graph.nodes, key=lambda node: node.op != "placeholder")
    [result] = nodes.pop().all_input_nodes
    nodes = [node for node in nodes if node.users]  # the rest only assert
    last_user = {source: node for node in nodes for source in node.all_input_nodes}
    slots = {first: "input"}
    free: list[str] = []  # a slot is used again, so that a pass holds only the values that it still needs
    tensors: dict[str, Tensor] = {}

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [plain(part) for part in argument]
        if isinstance(argument, torch.dtype):
            return {"slot": str(argument).removeprefix("torch.")}
        if isinstance(argument, torch.device):
            return {"slot": "device"}
        if not isinstance(argument, fx.Node):
            return argument
        if argument in slots:
            return {"slot": slots[argument]}
        if not isinstance(run.env[argument], Tensor):
            return run.env[argument]
        tensors[f"stored_{argument.name}"] = run.env[argument].clone(memory_format=torch.contiguous_format)
        return {"slot": f"stored_{argument.name}"}

    # How a tensor lies in memory differs between devices, so no step may rely on it.
    renamed = {
        "view.default": "reshape.default",
        "clone.default": "_to_copy.default",
        "alias.default": "_to_copy.default",
    }
    ignored = ("memory_format", "layout", "pin_memory")
    steps: list[dict[str, Any]] = []
    for node in nodes:
        sources = [source for source in node.all_input_nodes if source in slots]
        if not sources:
            continue
        step = {
            "operator": renamed.get(node.target.__name__, node.target.__name__),
            "arguments": plain(node.args),
            "keywords": {name: plain(value) for name, value in node.kwargs.items() if name not in ignored},
        }
        free += [slots[source] for source in sources if last_user[source] is node]
        if node is result:
            slots[node] = "output"
        else:
            slots[node] = free.pop() if free else f"value_{len(steps)}"
        steps.append(step | {"result": slots[node]})
    graph = Graph(steps, {name: list(tensor.shape) for name, tensor in tensors.items()})
    graph.load_state_dict(tensors, assign=True)
    return graph


@traceable()
def trace(layers: nn.Sequential, shape: Sequence[int], name: str) -> Graph:
    """A copy of the layers as a Graph, checked against them on batches of other sizes."""
    layers = copy.deepcopy(layers).cpu().float().eval()
    generator = torch.Generator().manual_seed(0)
    example, *others = (torch.rand(batch, *shape, generator=generator) for batch in (3, 1, 5))
    try:
        layers(example.clone())  # a wrong size then fails in one line, and not in the tracer's log
        graph = as_graph(operators_of(layers, example), example)
        for other in others:
            expected = layers(other.clone())
            if len(expected) != len(other):
                raise ValueError("it does not give one result for each of a batch")
            if not (graph(other) - expected).abs().max() <= 1e-3 * expected.abs().max():
                raise ValueError("it does not give the same finite result each time")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        fix = "give it layers that take that shape, and a forward that does the same for every input"
        raise Refusal(f"{name} cannot be traced on inputs of shape {tuple(shape)} ({cause}): {fix}") from error
    return graph
