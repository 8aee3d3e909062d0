"""A Hugging Face vision model as a frozen encoder."""

import inspect
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import envs
from envs import Refusal
from envs.files import portable
from stitch_eval import Player

from .networks import FROM_PYTHON, import_network

POOLED_WIDTH = 4096  # of a vision model's latent, over all frames: a map grows with its square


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


@torch.no_grad()
def import_vision_model(name: str, setup: envs.Setup, stage: int = 1) -> Player:
    try:
        import transformers
    except ImportError:
        raise Refusal(f'{name} is no file, and a vision model needs transformers: pip install ".[import]"') from None
    transformers.logging.set_verbosity_error()  # it would list a classifier's weights as unused
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
        model, report = transformers.AutoModel.from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="eager",  # a config may name code on the Hub here too
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        needs = "a preprocessor_config.json, safetensors weights and no code of its own"
        raise Refusal(f"{name} is no file, nor a vision model with {needs} ({cause}): check the name") from error
    # transformers fills missing weights with random ones. A pooler comes after every stage.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise Refusal(f"{name} lacks weights such as {missing[0]}: download or save it again")

    cut = Stage(getattr(model, "vision_model", model).float().eval(), stage, POOLED_WIDTH // setup.frame_stack)
    try:
        count = len(cut.stages(torch.zeros(1, 3, setup.size, setup.size))) - 1
    except Exception as error:
        cause = f"{name} is a {type(model).__name__}, whose stages cannot be read at {setup.size} px ({error!r:.200})"
        raise Refusal(f"{cause}: change --size, or {FROM_PYTHON}") from error
    if not 0 <= stage <= count:
        raise Refusal(f"--stage is {stage}, and {name} has {count} stages: use 0 to {count}")
    if not processor.get("do_normalize", True) or "image_mean" not in processor:
        return import_network(cut, setup, name=portable(name))
    return import_network(cut, setup, mean=processor["image_mean"], std=processor["image_std"], name=portable(name))
