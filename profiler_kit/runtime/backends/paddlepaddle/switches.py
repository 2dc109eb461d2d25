"""Paddle's own settings: what `--set` takes, and the TF32 switches behind `--precision`."""

from collections.abc import Iterator
from typing import Any

import paddle

from profiler_kit.core import values
from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported

AMP_LISTS = ("amp.black_list", "amp.white_list")
FUSIONS = tuple(
    f"build_strategy.{name}"
    for name in ("fuse_bn_act_ops", "fuse_elewise_add_act_ops", "fuse_bn_add_act_ops", "enable_addto")
)


def given(config: Config) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for key, value in config.set.items():
        if key.startswith("flags_"):
            checked[f"FLAGS_{key.removeprefix('flags_')}"] = value
        elif (name := values.pick(key, (*AMP_LISTS, *FUSIONS, "FLAGS_..."), "--set key for paddle")) in AMP_LISTS:
            checked[name] = list(map(str, value if isinstance(value, list) else [value]))
        else:
            checked[name] = values.boolean(value, name)
    return checked


def flags(config: Config) -> dict[str, Any]:
    return {name: value for name, value in given(config).items() if name.startswith("FLAGS_")}


def apply(config: Config) -> None:
    for name, value in flags(config).items():
        try:
            paddle.set_flags({name: value})
        except (ValueError, TypeError, RuntimeError):
            raise Unsupported(f"This build of Paddle has no flag {name} that takes {value!r}.") from None
    if config.device != "cpu":
        paddle.base.core.set_cudnn_switch(config.precision != "fp32-strict")
        paddle.base.core.set_cublas_switch(config.precision == "tf32")


def amp_lists(config: Config) -> dict[str, list[str]]:
    """The lists of operators that `--set` gives, as arguments of `auto_cast`."""
    return {f"custom_{name[4:]}": value for name, value in given(config).items() if name in AMP_LISTS}


def build_strategy(config: Config) -> Any:
    strategy = paddle.static.BuildStrategy()
    for name, value in given(config).items():
        if name in FUSIONS:
            setattr(strategy, name.partition(".")[2], value)
    return strategy


def read(config: Config) -> dict[str, Any]:
    return given(config) | (paddle.get_flags(list(names)) if (names := flags(config)) else {})


def without_effect(config: Config) -> Iterator[str]:
    state = read(config)
    for name, value in given(config).items():
        if state[name] != value:
            yield f"{name} was set to {value}, but is {state[name]}."
        elif name in AMP_LISTS and config.dtype == "float32":
            yield f"{name} changed nothing: it applies to mixed precision only."
        elif name in FUSIONS and (config.compile == "off" or paddle.base.framework.use_pir_api()):
            yield f"{name} changed nothing: only to_static on Paddle's old IR reads it."
