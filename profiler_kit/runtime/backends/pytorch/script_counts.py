"""Count the operators of a user's loop while it runs as it is written, in compiled graphs and in replicas too.

Compiled code is never run eagerly in order to be counted: eager `flex_attention`, for one, makes the whole matrix of
scores, which may not fit. A graph is counted on fake tensors instead, just before its compiled form runs.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

from profiler_kit.runtime.backends.pytorch import nest, patches, replicas, tracing
from profiler_kit.runtime.backends.pytorch.dispatch import without_anomaly_detection
from profiler_kit.runtime.backends.pytorch.operator_counts import OperatorCounts
from profiler_kit.runtime.faults import Function

RUNS_COMPILED_CODE = hasattr(TorchDispatchMode, "ignore_compile_internals")
"""Under any mode, an older torch runs compiled code eagerly."""

_COMPILED_BACKWARD = "CompiledFunctionBackward"
_counting: list["ScriptCounts"] = []


@functools.cache
def follow_graphs() -> bool:
    """Hook the compiler, and give whether all graphs can be counted. Those compiled before this cannot."""
    module = "torch._dynamo.output_graph"
    patches.on_import(module, lambda _: patches.patch(f"{module}.OutputGraph.call_user_compiler", _compile))
    return not tracing.graphs()


def _compile(original: Function, output: Any, graph: Any, *args: Any, **kwargs: Any) -> Function:
    compiled = original(output, graph, *args, **kwargs)
    if output.export:
        return compiled

    # Without functools.wraps: dynamo would follow the copied attributes to the function within, and call that.
    def run(*inputs: Any) -> Any:
        if _counting and _counting[-1] in _get_current_dispatch_mode_stack():
            return _counting[-1].run_graph(graph, compiled, inputs)
        return compiled(*inputs)

    return run


class ScriptCounts(OperatorCounts):
    def __init__(self, counts_now: Callable[[], bool] = lambda: True) -> None:
        super().__init__(counts_now)
        self.missed_graphs = False
        self.on_operator: Function | None = None
        """Gets what `see` gets, for each operator outside compiled code."""

        self._in_graph: set[int] = set()
        """The threads that are running a compiled graph."""

        self._lock = threading.RLock()  # Each card has threads of its own, for forward and for backward.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> "ScriptCounts":
        _counting.append(self)
        self._leave_replicas = replicas.around_replicas(self._on_this_thread)
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._leave_replicas()
        _counting.remove(self)

    @contextmanager
    def _on_this_thread(self) -> Iterator[None]:
        if self in _get_current_dispatch_mode_stack():  # A single replica gets no thread.
            yield
            return
        _push_mode(self)
        try:
            yield
        finally:
            _pop_mode()

    def see(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        node = torch._C._current_autograd_node()
        if threading.get_ident() not in self._in_graph and not (node and node.name() == _COMPILED_BACKWARD):
            with self._lock:
                super().see(func, args, kwargs, output)
                if self.on_operator:
                    self.on_operator(func, args, kwargs, output)

    def run_graph(self, graph: torch.fx.GraphModule, compiled: Function, inputs: tuple[Any, ...]) -> Any:
        thread, first_node = threading.get_ident(), torch._C._autograd._get_sequence_nr()
        if thread in self._in_graph:
            return compiled(*inputs)
        backward = self._count_forward(graph, inputs) if self.active and self._counts_now() else None
        self._in_graph.add(thread)
        try:
            outputs = compiled(*inputs)
        finally:
            self._in_graph.remove(thread)
        # Without that node, as with the backend `eager`, backward is ordinary operators.
        if backward and (node := _compiled_backward(outputs, first_node)):
            node.register_prehook(lambda _: self.add(backward))
        return outputs

    def _count_forward(self, graph: torch.fx.GraphModule, inputs: tuple[Any, ...]) -> OperatorCounts | None:
        """Count the graph's forward, and give the counts of its backward, which may or may not follow."""
        devices = {each.device.type for each in nest.tensors(inputs)} - {"meta"}
        autocast = {name: torch.get_autocast_dtype(name) for name in devices if torch.is_autocast_enabled(name)}
        # A graph may switch autocast or gradients on and off. Those are settings of a thread.
        with without_anomaly_detection(), ThreadPoolExecutor(1) as pool:  # A fake gradient cannot be checked for NaN.
            counted = pool.submit(_count_fake, graph, inputs, torch.is_grad_enabled(), autocast)
        if error := counted.exception():  # This may be real training, which no fault of ours may end.
            self.missed_graphs = True
            self.left_out.add(f"a compiled graph ({type(error).__name__})")
            return None
        forward, backward = counted.result()
        self.add(forward)
        return backward

    def add(self, other: OperatorCounts) -> None:
        with self._lock:
            super().add(other)


def _count_fake(
    graph: torch.fx.GraphModule, inputs: tuple[Any, ...], with_gradients: bool, autocast: dict[str, torch.dtype]
) -> tuple[OperatorCounts, OperatorCounts]:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    if graph.state_dict():
        raise NotImplementedError("The graph holds real tensors, which running it might change.")
    torch.set_grad_enabled(with_gradients)
    for device, dtype in autocast.items():
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, dtype)
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = tree_map_only(Tensor, mode.from_tensor, inputs)
    with mode, torch.autograd.set_multithreading_enabled(False):
        with OperatorCounts() as forward:
            outputs = graph(*fakes)
        ends, starts = (tuple(x for x in nest.tensors(each) if x.requires_grad) for each in (outputs, fakes))
        gradients = tuple(map(torch.empty_like, ends))
        for device in autocast:
            torch.set_autocast_enabled(device, False)
        with OperatorCounts() as backward:
            if ends and starts:  # Not through torch.autograd, whose backward has our hooks around it.
                _engine_run_backward(ends, gradients, False, False, starts, True, accumulate_grad=False)
    if error := forward.error or backward.error:
        raise RuntimeError(error)
    return forward, backward


def _compiled_backward(outputs: Any, first_node: int) -> Any:
    """The autograd node of a compiled graph. Its outputs may be views of what that node gives."""
    nodes = [each.grad_fn for each in nest.tensors(outputs)]
    for node in nodes:
        if node and not hasattr(node, "variable") and node._sequence_nr() >= first_node:
            if node.name() == _COMPILED_BACKWARD:
                return node
            nodes += [earlier for earlier, _ in node.next_functions if earlier not in nodes]
    return None
