"""Find the batches, passes and updates of an unchanged Paddle loop."""

import os
from threading import get_ident
from typing import Any

import paddle
from paddle.io.dataloader import dataloader_iter

from profiler_kit.core.facts import Loader
from profiler_kit.core.measurement import OTHER
from profiler_kit.core.messages import Started
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers.observer import QUEUED, Observer
from profiler_kit.runtime.drivers.steps import EVALUATED, Epoch, StepFinder
from profiler_kit.runtime.faults import Function, ignored, observing
from profiler_kit.runtime.loaders import first_shape
from profiler_kit.runtime.patching import patch


class PaddleHooks(Observer):
    def __init__(self, steps: StepFinder) -> None:
        self._steps, self._optimizer = steps, ""
        patch(paddle.nn.Layer, "__call__", observing(self._forward))
        patch(paddle.Tensor, "backward", observing(self._backward))
        patch(paddle.io.DataLoader, "__iter__", observing(self._begin_epoch))
        for kind in (dataloader_iter._DataLoaderIterSingleProcess, dataloader_iter._DataLoaderIterMultiProcess):
            patch(kind, "__next__", observing(self._fetch))
        for kind in vars(paddle.optimizer).values():
            for name in ("step", "minimize") if isinstance(kind, type) else ():
                if name in vars(kind):
                    patch(kind, name, observing(self._update))

    def _unwatched(self, original: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        self._steps.thread = None
        try:
            return original(*args, **kwargs)
        finally:
            self._steps.thread = self._steps.main

    def _forward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        steps, layer = self._steps, args[0]
        if get_ident() != steps.thread or not (layer._parameters or layer._sub_layers):
            return original(*args, **kwargs)
        if not steps.loop.steps_seen and steps.loop.observer is not self:
            steps.loop.observer.close()
            steps.loop.observe(self)
        trains = paddle.is_grad_enabled()
        rows = next(iter(first_shape(args[1:])), None) if steps.wants_inputs or not trains else None
        if not trains:
            steps.forward_without_gradients(layer.training, True, rows)
        else:
            if steps.is_setting_up():
                steps.training_rows = steps.training_rows or rows
            steps.forward(layer.training)
            if steps.wants_inputs:
                steps.inputs(rows, 0)
        output = self._unwatched(original, args, kwargs)
        if steps.state is EVALUATED and not trains:
            steps.after_evaluation()
        return output

    def _backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if get_ident() != self._steps.thread:
            return original(*args, **kwargs)
        self._steps.before_backward(True)
        try:
            return self._unwatched(original, args, kwargs)
        finally:
            self._steps.after_backward()

    def _update(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if get_ident() != self._steps.thread or not paddle.in_dynamic_mode():
            return original(*args, **kwargs)
        self._optimizer = self._optimizer or type(args[0]).__name__
        self._steps.before_update(args[0])
        result = self._unwatched(original, args, kwargs)
        self._steps.after_update(args[0])
        return result

    def _begin_epoch(self, original: Function, loader: Any) -> Any:
        if get_ident() != self._steps.thread:
            return original(loader)
        self._steps.before_epoch()
        iterator = self._unwatched(original, (loader,), {})
        self._steps.loop.clock.mark(OTHER)
        self._steps.loop.recorder.loader_memory.follow(iterator)
        # Even without workers, a thread reads ahead.
        settings = Loader(num_workers=loader.num_workers, prefetch_factor=loader.prefetch_factor)
        with ignored():  # A stream has no length.
            settings.epoch_batches = len(loader)
        iterator._profkit = Epoch(id(loader), settings)
        return iterator

    def _fetch(self, original: Function, iterator: Any) -> Any:
        if get_ident() != self._steps.thread or not (epoch := getattr(iterator, "_profkit", None)):
            return original(iterator)
        self._steps.before_batch(epoch)
        try:
            batch = self._unwatched(original, (iterator,), {})
        except BaseException:
            self._steps.after_epoch()
            raise
        self._steps.after_batch(next(iter(first_shape(batch)), None), epoch)
        return batch

    def describe(self, started: Started) -> Device:
        super().describe(started)
        device, threads = paddle.get_device().replace("gpu", "cuda"), os.environ.get("OMP_NUM_THREADS", "1")
        started.settings.framework, started.settings.device = "paddle", device
        started.settings.threads = int(threads) if threads.isdecimal() else None
        started.versions["paddle"] = paddle.__version__
        started.facts.optimizer = self._optimizer
        started.remarks = [] if device == "cpu" else [QUEUED]
        return Device()
