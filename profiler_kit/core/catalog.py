"""The built-in models, and how a model's name leads to the function that builds it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct

from profiler_kit.core.edits import Edits
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.values import fold, match, suggest

GPU_BATCH = 32
CPU_BATCH = 4


class Source(Struct, frozen=True, kw_only=True):
    """Where a worker finds a model's builder, or a script."""

    target: str
    """`file.py:function` or `package.module:function`. For a script, its path, its module or a command's program."""

    arguments: list[str] = []
    """A script's, with each `{NAME}` filled in."""

    torchrun: bool = False
    """Whether a script gets torchrun's environment, which it then does on one rank too."""

    trained_in: str | None = None
    """The file that took a command's steps, once a trial has shown it."""

    edits: Edits | None = None
    """With these, a script's trial runs its patched copy."""

    args: dict[str, Any] = {}
    pickled: bytes | None = None
    """The builder itself, when it was given as a function."""

    cwd: str | None = None
    paths: list[str] = []
    """Further folders to import from."""

    off_limits: str | None = None
    """A folder that no module may come from: the working tree, when another commit is measured."""

    own_tree: str | None = None
    own_code: dict[str, list[str]] = {}
    """Where commits are compared: this side's folder, and the digests of its modules, by their installed paths."""


@dataclass(frozen=True, slots=True)
class BuiltIn:
    about: str
    target: str
    batch: int = 128
    cpu_batch: int = CPU_BATCH
    args: dict[str, Any] = field(default_factory=dict)


def _convnet(about: str, name: str, batch: int = 128) -> BuiltIn:
    return BuiltIn(about, "convnets:build", batch, args={"name": name})


_TORCH = {
    "alexnet": _convnet("AlexNet, 3x224x224", "alexnet"),
    "vgg11": _convnet("VGG-11, 3x224x224", "vgg11", 64),
    "inception_v3": _convnet("Inception v3 without its auxiliary head, 3x299x299", "inception_v3", 32),
    "resnet50": _convnet("ResNet-50, 3x224x224", "resnet50"),
    "resnext101": _convnet("ResNeXt-101 32x8d, 3x224x224", "resnext101_32x8d"),
    "wide_resnet50_2": _convnet("Wide ResNet-50-2, 3x224x224", "wide_resnet50_2"),
    "mnasnet0_5": _convnet("MnasNet 0.5, 3x224x224", "mnasnet0_5"),
    "squeezenet1_0": _convnet("SqueezeNet 1.0, 3x224x224", "squeezenet1_0"),
    "mobilenet_v2": _convnet("MobileNetV2, 3x224x224", "mobilenet_v2"),
    "shufflenet": _convnet("ShuffleNet V2 x1.0, 3x224x224", "shufflenet_v2_x1_0"),
    "densenet121": _convnet("DenseNet-121, 3x224x224", "densenet121", 32),
    "unet": BuiltIn("U-Net segmentation, 3x128x128", "unet:build", 32, 2),
    "unet3d": BuiltIn("3-D U-Net segmentation, 4x64x64x64", "unet:build_3d", 6, 1),
    "cropnet": BuiltIn("Satellite time series: three inputs, three losses", "cropnet:build", 4, 1),
    "gpt": BuiltIn("Small decoder, 256 tokens", "gpt:build", 16, 2),
}

_KERAS = {
    "ResNet50": BuiltIn("ResNet-50, 3x224x224", "keras_applications:build", args={"name": "ResNet50"}),
    "lraspp": BuiltIn("MobileNetV3 LR-ASPP segmentation, 3x256x256", "keras_lraspp:build", 32),
    "unet": BuiltIn("U-Net segmentation, 3x128x128", "keras_unet:build", 32, 2),
}
_PADDLE = {"resnet50": BuiltIn("ResNet-50, 3x224x224", "paddle_resnet:build", 32)}

BUILT_IN = {name: {"torch": _TORCH, "keras": _KERAS, "paddle": _PADDLE}[it.models] for name, it in FRAMEWORKS.items()}

_KERAS_APPLICATION = re.compile(
    r"(ConvNeXt|DenseNet|EfficientNet|Inception|MobileNet|NASNet|ResNet|VGG)(?!_)[A-Z0-9a-z]*|Xception"
)
"""How `keras.applications` spells its names. It tells `ResNet50` from torchvision's `resnet50` without an import."""

LIBRARIES = {"timm": ("from_timm:build", "timm"), "hf": ("from_hf:build", "transformers")}
"""For each prefix, its builder and the optional package that the builder needs."""


def frameworks_for(model: str) -> list[str]:
    """The frameworks that may have this model, in the order in which they are asked."""
    keras = [name for name, framework in FRAMEWORKS.items() if framework.models == "keras"]
    if fold(model) == "lraspp":
        return [name for name in keras if FRAMEWORKS[name].on_torch]
    if _KERAS_APPLICATION.fullmatch(model.strip()):
        return [keras[0], DEFAULT_FRAMEWORK]
    if re.fullmatch(_KERAS_APPLICATION.pattern, model.strip(), re.I):
        return [DEFAULT_FRAMEWORK, keras[0]]
    return [DEFAULT_FRAMEWORK]


def canonical(model: str, framework: str, classifiers: list[str]) -> str:
    """The model's name as we record it. `classifiers` are the names that the framework offers."""
    model = model.strip()
    prefix, colon, rest = model.partition(":")
    if colon and fold(prefix) in LIBRARIES:
        if FRAMEWORKS[framework].models != "torch":
            raise ProfkitError(f"{model} is a torch model, and the framework is {framework}.", "Check --framework.")
        return f"{fold(prefix)}:{rest.strip()}"
    if colon:
        return model
    if model.endswith(".py"):
        raise ProfkitError(
            f"{model} needs the name of a function.",
            f"Write it like {model}:build. To run it as a script, leave out -m.",
        )
    known = [*BUILT_IN[framework], *classifiers]
    if found := match(model, known):
        return found
    if others := [name for name, models in BUILT_IN.items() if match(model, models)]:
        raise ProfkitError(f"{framework} has no model {model!r}.", f"Give --framework {' or '.join(others)}.")
    hint = suggest(model, known, "`profkit models` lists them; your own is file.py:function.")
    raise ProfkitError(f"Unknown model {model!r}.", hint)


def is_users(model: str) -> bool:
    return ":" in model and model.partition(":")[0] not in LIBRARIES


def needs_package(model: str) -> str | None:
    prefix, colon, _ = model.partition(":")
    return LIBRARIES[prefix][1] if colon and prefix in LIBRARIES else None


def source_of(model: str, framework: str = DEFAULT_FRAMEWORK) -> Source:
    if is_users(model):
        where, _, function = model.rpartition(":")
        if not (where.endswith(".py") or os.sep in where):
            return Source(target=model, cwd=os.getcwd())
        path = Path(where).expanduser()
        if not path.is_file():
            others = [str(path.with_name(other.name)) for other in path.parent.glob("*.py")]
            hint = suggest(where, others, f"Paths start from {Path.cwd()}.")
            raise ProfkitError(f"There is no file {where}.", hint)
        if path.suffix != ".py":
            raise ProfkitError(f"{where} is not a Python file.", "Give a model as file.py:function.")
        return Source(target=f"{path.absolute()}:{function}", cwd=os.getcwd())
    prefix, colon, name = model.partition(":")
    if colon:
        target, args = LIBRARIES[prefix][0], {"name": name}
    else:
        entry = _entry(model, framework) or _convnet("", model)
        target, args = entry.target, entry.args
    return Source(target=f"profiler_kit_models.{target}", args=args)


def _entry(model: str, framework: str) -> BuiltIn | None:
    if model in BUILT_IN[framework] or BUILT_IN[framework] is not _KERAS or ":" in model:
        return BUILT_IN[framework].get(model)
    return BuiltIn("", "keras_applications:build", args={"name": model})


def default_batch(model: str, framework: str, *, accelerator: bool) -> int:
    if entry := _entry(model, framework):
        return entry.batch if accelerator else entry.cpu_batch
    return GPU_BATCH if accelerator else CPU_BATCH
