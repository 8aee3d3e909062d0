"""A Hugging Face vision model as a frozen encoder."""

import inspect
import json
import math
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

import envs
from envs import Refusal
from envs.files import portable
from envs.setups import LIMITS
from stitch_eval import Player

from .networks import FROM_PYTHON, import_network

POOLED_WIDTH = 4096  # of a vision model's latent, over all frames: a map grows with its square
DEFAULT_SIZE = 84
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
WEIGHTS_FILES = ("model.safetensors", "model.safetensors.index.json")


class Stage(nn.Module):
    """A vision model's features after one of its stages, averaged over the finest grid that fits in `width` values."""

    def __init__(self, model: nn.Module, stage: int, width: int) -> None:
        super().__init__()
        self.model = model
        self.stage = stage
        self.width = width

    def stages(self, pixels: Tensor) -> tuple[Tensor, ...]:
        options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            options["interpolate_pos_encoding"] = True  # frames are smaller than the pictures that it learned from
        return self.model(pixel_values=pixels, **options).hidden_states

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.stages(pixels)[self.stage]
        if features.ndim == 3:  # (batch, tokens, channels), where any class tokens come before the square of patches
            side = math.isqrt(features.shape[1])
            features = features[:, -side * side :].mT.unflatten(2, (side, side))
        _, channels, side, _ = features.shape
        grid = min(max(math.isqrt(self.width // channels), 1), side)
        # Two products do what adaptive pooling does, and ONNX has them for every size.
        shares = F.adaptive_avg_pool1d(torch.eye(side), grid)
        return shares.T @ features @ shares


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def fetch(name: str, patterns: list[str]) -> Path:
    """A folder with these files of the model. Given a name, transformers would ask the Hub to convert pickles."""
    import huggingface_hub

    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        cause = f"{name} is no file, and the Hub did not give it ({first_line(error)})"
        raise Refusal(f"{cause}: check the name and the connection") from error


def checked_folder(name: str) -> Path:
    """Weights are downloaded only for a model whose settings can be read."""
    folder = fetch(name, ["config.json", *PROCESSOR_FILES])
    try:
        config = dict(json.loads((folder / "config.json").read_text()))
    except (OSError, TypeError, ValueError):
        raise Refusal(f"{name} has no readable config.json, so transformers did not save it: {FROM_PYTHON}") from None
    if "pretrained_cfg" in config:
        fix = "build it with timm.create_model, and pass it to import_network"
        raise Refusal(f"{name} is a model of the timm library, and not of transformers: {fix}")
    if not any((folder / file).exists() for file in PROCESSOR_FILES):
        raise Refusal(f"{name} has no {PROCESSOR_FILES[0]}, which says how it takes pictures: name a vision model")
    folder = fetch(name, [*WEIGHTS_FILES, "model-*.safetensors"])
    if not any((folder / file).exists() for file in WEIGHTS_FILES):
        fix = "if you trust it, load it in Python and import what save_pretrained writes"
        raise Refusal(f"{name} has no safetensors weights, and pickled ones are never opened: {fix}")
    return folder


def load_model(name: str) -> tuple[nn.Module, Any]:
    """The part of a model that sees, and its image processor."""
    try:
        import transformers
    except ImportError:
        raise Refusal(f'{name} is no file, and a vision model needs transformers: pip install ".[import]"') from None
    transformers.logging.set_verbosity_error()  # it would list a classifier's weights as unused
    transformers.logging.disable_progress_bar()
    folder = checked_folder(name)
    try:
        model, report = transformers.AutoModel.from_pretrained(
            folder,
            trust_remote_code=False,
            attn_implementation="eager",  # a config may name code on the Hub here too
            use_safetensors=True,
            output_loading_info=True,
        )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        if isinstance(error, ImportError) or "torchvision" in str(error):
            cause = " ".join(str(error).split())[:400]
            raise Refusal(f"{name} needs a package that is missing ({cause}): install it") from error
        cause = f"{name} is no vision model that transformers builds with no code of its own ({first_line(error)})"
        raise Refusal(f"{cause}: {FROM_PYTHON}") from error
    check_weights(name, model, report)
    if model.config.model_type == "vit_mae":  # it would hide most patches, and shuffle the rest
        model.embeddings.random_masking = lambda patches, noise=None: (patches, None, None)
    return getattr(model, "vision_model", model).float().eval(), processor


def check_weights(name: str, model: Any, report: dict[str, Any]) -> None:
    """transformers makes up missing weights and drops spare ones. Only what comes after every stage may be either."""
    missing = [key for key in report["missing_keys"] if "pooler" not in key]
    if missing:
        raise Refusal(f"{name} lacks weights such as {min(missing)}: download or save it again")
    parts = tuple(f"{part}." for part, _ in model.named_children() if part != "pooler")
    prefix = f"{model.base_model_prefix}."
    spare = [key for key in report["unexpected_keys"] if key.removeprefix(prefix).startswith(parts)]
    if spare:
        cause = f"{name} has weights that its config.json has no place for, such as {min(spare)}"
        raise Refusal(f"{cause}: download or save it again")


def colour_map(name: str, processor: Any) -> nn.Conv2d:
    """What the processor does to a pixel, such as turning it to BGR, measured on pictures of one colour each."""
    colours = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (200, 90, 30)]
    layer = nn.Conv2d(3, 3, 1)
    try:
        pictures = [Image.new("RGB", (DEFAULT_SIZE, DEFAULT_SIZE), colour) for colour in colours]
        pixels = processor(pictures, return_tensors="pt")["pixel_values"].float()
        _, _, height, width = pixels.shape
        found = pixels[:, :, height // 2, width // 2]
        black = found[0]
        layer.load_state_dict({"weight": (found[1:4] - black).T[:, :, None, None], "bias": black})
        given = torch.tensor(colours)[:, :, None, None] / 255
        if not torch.allclose(layer(given).flatten(1), found, atol=1e-4 * float(found.abs().max())):
            raise ValueError("it does more than scale and mix a pixel's colours")
    except Exception as error:
        cause = f"{name} has a {type(processor).__name__}, which cannot be followed ({first_line(error)})"
        raise Refusal(f"{cause}: {FROM_PYTHON}") from error
    return layer


def fault_at(size: int, cut: Stage) -> str | None:
    """Why the stage cannot take frames of this size. Patches and strides drop what is left over at the far edges."""
    pixels = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        stages = cut.stages(pixels)
        count = len(stages) - 1
    except Exception as error:
        return f"cannot be run at {size} px ({first_line(error)})"
    if not 0 <= cut.stage <= count:
        raise Refusal(f"--stage is {cut.stage}, and the model has {count} stages: use 0 to {count}")
    pixels[:, :, -1] += 10
    if torch.equal(cut.stages(pixels)[cut.stage], stages[cut.stage]):
        return f"never sees a frame's last rows and columns at {size} px"
    return None


def fitting_size(name: str, cut: Stage, size: int | None) -> int:
    """The size that was asked for, or by default the first from DEFAULT_SIZE at which the stage sees every pixel."""
    start = size or DEFAULT_SIZE
    fault = fault_at(start, cut)
    if not fault:
        return start
    smallest, largest = LIMITS["size"]
    others = [*range(start + 1, largest + 1), *range(start - 1, smallest - 1, -1)]
    fitting = next((other for other in others if not fault_at(other, cut)), None)
    if fitting is None:
        raise Refusal(f"{name} {fault}, and no size up to {largest} does better: {FROM_PYTHON}")
    if size:
        raise Refusal(f"{name} {fault}: use --size {fitting}")
    return fitting


@torch.no_grad()
def import_vision_model(name: str, setup: envs.Setup, stage: int = 1, size: int | None = None) -> Player:
    model, processor = load_model(name)
    cut = Stage(model, stage, POOLED_WIDTH // setup.frame_stack)
    setup = setup.under(size=fitting_size(name, cut, size))
    return import_network(nn.Sequential(colour_map(name, processor), cut), setup, name=portable(name))
