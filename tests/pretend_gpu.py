"""Runs every script on a device called gpu:0, which computes on the CPU and is as strict about placement as CUDA.

A backend cannot be unregistered, so test_gpu.py runs this file as a process. It says nothing of CUDA's own kernels.
"""

import copy
import importlib
import sys
from pathlib import Path

import torch
from torch.utils import _python_dispatch, _pytree, backend_registration

backend_registration._setup_privateuseone_for_python_backend("gpu")
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("gpu", 0)
CPU = torch.device("cpu")


class Remote(torch.Tensor):
    """A tensor that claims to be on the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        remote = torch.Tensor._make_wrapper_subclass(
            cls, local.shape, local.stride(), local.storage_offset(), dtype=local.dtype, device=DEVICE
        )
        remote.local = local
        return remote

    def numpy(self):
        raise TypeError("a tensor on the device needs .cpu() before .numpy()")

    def tolist(self):
        return self.local.tolist()

    def __reduce_ex__(self, protocol):
        return self.local.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        other = Remote(copy.deepcopy(self.local, memo))
        return torch.nn.Parameter(other, self.requires_grad) if isinstance(self, torch.nn.Parameter) else other

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        refuse_misplaced(operator, arguments, keywords)
        local_arguments, local_keywords = _pytree.tree_map_only(Remote, lambda one: one.local, (arguments, keywords))
        target = local_keywords.get("device")
        if target:
            local_keywords["device"] = CPU
        result = operator(*local_arguments, **local_keywords)
        if operator is torch.ops.aten.copy_.default:
            return arguments[0]
        if target == CPU or result is None:
            return result
        result = _pytree.tree_map_only(torch.Tensor, Remote, result)
        return _python_dispatch.return_and_correct_aliasing(operator, arguments, keywords, result)


def refuse_misplaced(operator, arguments, keywords):
    """As on CUDA, only a copy's two ends, a scalar and the indices into a tensor may be on the CPU."""
    name = operator.overloadpacket.__name__
    assert not keywords.get("generator"), f"{name} was given a generator on the CPU"
    if name == "copy_":
        return
    if name.strip("_") in ("index", "index_put", "index_put_impl"):
        arguments = (arguments[0], *arguments[2:])
    for value in _pytree.tree_leaves((arguments, keywords)):
        is_local = isinstance(value, torch.Tensor) and not isinstance(value, Remote)
        assert not (is_local and value.ndim), f"{name} mixes the device with the CPU"


def made_on_the_device(operator):
    return lambda *arguments, **keywords: Remote(operator(*arguments, **keywords | {"device": CPU}))


def copy_in(source, target, non_blocking=False):
    target.local.copy_(source)
    return target


library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_in, "PrivateUse1")
for name in ("empty.memory_format", "empty_strided.default", "eye.default", "randperm.default"):
    family, overload = name.split(".")
    operator = getattr(getattr(torch.ops.aten, family), overload)
    library.impl(operator, made_on_the_device(operator), "PrivateUse1")


def run(name, flags):
    script = importlib.import_module(name)
    script.pick_device = lambda name: DEVICE
    script.main(flags.split())


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent))
    tiny = "--num-envs 2 --num-steps 4 --total-timesteps 16 --eval-episodes 1 --num-workers 1 --frame-skip 32"
    few = "--num-anchors 40 --steps 60"
    relative = "--head relative --num-anchors 8 --anchors"
    brief = "--episodes 1 --max-steps 3 --kernel-features 8 --local-steps 2 --num-anchors 40"
    run("ppo_carracing", f"{tiny} --run-dir green")
    run("collect_anchors", f"--drivers green --visuals green red {few} --out car.npz")
    run("ppo_carracing", f"{tiny} --visual red {relative} car.npz --anchor-update average --run-dir red")
    run("ppo_carracing", f"{tiny} --init-from green --freeze encoder --task no_idle --network small")
    run("collect_anchors", f"--env-id Breakout --frame-skip 32 {few} --out breakout.npz")
    run("ppo_atari", f"{tiny} --env-id Breakout {relative} breakout.npz --run-dir breakout")
    run("ppo_atari", f"{tiny} --env-id Breakout {relative} breakout.npz --network small --anchor-update gradient")
    run("ppo_gym", f"{tiny} --env-id examples.catch:CatchContinuous-v0")
    run("stitch_eval", f"--encoders red --controllers green --baselines --methods default tuned unpaired {brief}")
    run("stitch_eval", f"--encoders untrained:red --controllers breakout {brief} --save-agent joined")
    stitch_eval = sys.modules["stitch_eval"]
    on_the_device = stitch_eval.load_agent("green")
    stitch_eval.pick_device = torch.device
    on_the_cpu = stitch_eval.load_agent("red", device="cpu")
    stitch_eval.stitch(on_the_cpu, on_the_device, "car.npz", "ridge").evaluate(episodes=1, max_steps=3)
