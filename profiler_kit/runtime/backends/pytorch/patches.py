"""Every name of torch's that profkit patches or that is private, and the functions that patch them.

torch may change any of these in a release. `require` checks them before they are used, and `profkit doctor` runs this
module to check them all. Within `all_or_nothing`, a failure undoes the patches, the last first.
"""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from wrapt import register_post_import_hook

from profiler_kit.runtime import faults, patching

HOOKS, COUNTS, EXPORTS = "following a script's steps", "counting and tracing operators", "following a script's exports"
COMPILER, PREDICTION, NUMERICS = "following torch.compile", "predicting memory", "the numerical check"
LAYOUT, SCALING, FUSING, RANKS = "channels_last in a script", "fp16 in a script", "--optimizer fused", "several ranks"
MISTAKES, CACHES = "finding a script's mistakes", "timing a script's empty_cache"
SANDBOX, PINNING = "redirecting a trial's checkpoints", "--pin-memory"
KERNELS = "--attention cudnn"
SWITCHING = "switching a running loader"

# For each feature and each owner within `torch`, the names. `self.x` is an attribute of a class's instances.
_NAMES = {
    HOOKS: {
        "": "compile _disable_dynamo _C._autograd._get_sequence_nr _C._is_tracing _guards.CompileContext.try_get",
        "amp.GradScaler": "step unscale_",
        "autocast": "__enter__ self._enabled self.fast_dtype",
        "autograd": "_engine_run_backward Variable._execution_engine profiler.profile.__init__",
        "cuda.CUDAGraph": "capture_begin capture_end replay",
        "jit": "_recursive.create_script_module",
        "nn.Module": "__init__ _call_impl _compiled_call_impl _wrapped_call_impl",
        "nn.modules.module": "_global_forward_pre_hooks register_module_forward_pre_hook register_module_forward_hook",
        "nn.utils": "clip_grad_norm_ clip_grad_value_ clip_grad.clip_grad_norm_ clip_grad.clip_grad_value_",
        "optim.Optimizer": "__init__ zero_grad",
        "optim.optimizer": "_global_optimizer_pre_hooks _global_optimizer_post_hooks register_optimizer_step_pre_hook",
        "profiler.profiler": "_KinetoProfile.__init__",
        "utils.data._utils.worker": "_worker_loop",
        "utils.data.DataLoader": "__init__ __iter__ self._iterator",
        "utils.data.dataloader._BaseDataLoaderIter": "__next__ _next_index self._auto_collation self._sampler_iter",
        "utils.data.dataloader._MultiProcessingDataLoaderIter": "self._workers",
    },
    COUNTS: {
        "": "_mkldnn UntypedStorage.resize_ Tensor._indices Tensor._values utils._pytree.tree_map_only",
        "_C": "_TorchDispatchModeKey.FAKE _get_dispatch_mode _len_torch_dispatch_stack _current_graph_task_id "
        "_current_autograd_node _FunctionBase._sequence_nr",
        "autograd": "_profiler_enabled _record_function_with_args_enter _record_function_with_args_exit "
        "graph._engine_run_backward",
        "nn.parallel.data_parallel": "parallel_apply",
        "utils._python_dispatch": "TorchDispatchMode is_traceable_wrapper_subclass _get_current_dispatch_mode "
        "_get_current_dispatch_mode_stack _push_mode _pop_mode",
    },
    MISTAKES: {
        "": "set_anomaly_enabled fx.traceback.format_stack optim.Optimizer.add_param_group "
        "utils._python_dispatch._disable_current_modes",
        "_C": "_set_deterministic_algorithms _get_deterministic_fill_uninitialized_memory",
    },
    CACHES: {"": "cuda.empty_cache cuda.memory.empty_cache mps.empty_cache"},
    EXPORTS: {"": "jit.trace jit.trace_module export.export onnx.export"},
    COMPILER: {
        "_dynamo.config": "skip_nnmodule_hook_guards",
        "_dynamo": "output_graph.OutputGraph.call_user_compiler utils.counters utils.calculate_time_spent",
        "_dynamo.eval_frame": "skip_code OptimizedModule.__call__ OptimizedModule.self._orig_mod",
        "": "_functorch.config _subclasses.fake_tensor.FakeTensorMode",
    },
    LAYOUT: {
        "": "_C._storage_Use_Count UntypedStorage._cdata Tensor.numpy optim.Optimizer.state_dict",
        "nn": "parallel.DistributedDataParallel.__init__ utils.parameters_to_vector "
        "utils.convert_parameters.parameters_to_vector",
    },
    SCALING: {
        "": "_foreach_mul_ _foreach_zero_ _amp_foreach_non_finite_check_and_unscale_ amp.GradScaler.scale "
        "optim.Optimizer._patch_step_function",
        "Tensor": "_version _backward_hooks _post_accumulate_grad_hooks",
    },
    PINNING: {"": "Tensor.to Tensor.cuda utils.data._utils.pin_memory.pin_memory"},
    KERNELS: {"_C": "_get_sdp_priority_order _set_sdp_priority_order"},
    FUSING: {"": "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_ GradScaler.self._step_supports_amp_scaling"},
    SWITCHING: {
        "utils.data.DataLoader": "_get_iterator _index_sampler _auto_collation",
        "utils.data.dataloader._BaseDataLoaderIter": "_next_data self._num_yielded self._index_sampler",
        "utils.data.dataloader._MultiProcessingDataLoaderIter": "_shutdown_workers",
    },
    RANKS: {
        "": "testing._internal.distributed.fake_pg.FakeStore",
        "distributed.tensor._sharding_prop": "ShardingPropagator._propagate_tensor_meta_non_cached",
        "nn.parallel.DistributedDataParallel": "self._has_rebuilt_buckets",
    },
    NUMERICS: {
        "_C._functorch": "peek_interpreter_stack",
        "": "Tensor.__sub__ rand_like randn_like seed _inductor.config.fallback_random nn.modules.batchnorm._BatchNorm",
        "nn.functional": "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout "
        "mse_loss l1_loss smooth_l1_loss huber_loss gaussian_nll_loss",
        "utils.data": "dataloader._DatasetKind.create_fetcher _utils.fetch._IterableDatasetFetcher.self.dataset_iter",
    },
    # The sandbox is installed before torch is imported, so it wraps these itself.
    SANDBOX: {
        "serialization": "_open_zipfile_writer load",
        "jit": "_script.RecursiveScriptModule.save _serialization.load",
    },
    PREDICTION: {
        "": "clear_autocast_cache autocast.__init__ Tensor._make_subclass",
        "utils._python_dispatch": "_disable_current_modes",
        "_C": "_ExcludeDispatchKeyGuard _disabled_torch_function_impl _dispatch_get_registrations_for_dispatch_key",
        "nn": "Module._apply Module.self._buffers Parameter.__new__ functional.dropout init._no_grad_trunc_normal_",
        "ops.aten": "_scaled_dot_product_attention_math _scaled_dot_product_flash_attention "
        "_scaled_dot_product_efficient_attention",
    },
}
PATHS = {
    feature: [f"torch.{owner}.{name}".replace("..", ".") for owner, names in owners.items() for name in names.split()]
    for feature, owners in _NAMES.items()
}


class TorchChanged(Exception):
    """The installed torch lacks a name that profkit needs."""


def require(*features: str) -> None:
    missing = {each: [path.replace(".self.", ".") for path in PATHS[each] if not _exists(path)] for each in features}
    if said := [f"{', '.join(paths)}, needed for {feature}" for feature, paths in missing.items() if paths]:
        raise TorchChanged(f"torch {torch.__version__} has no {'; and no '.join(said)}.")


def _exists(path: str) -> bool:
    owner, _, attribute = path.partition(".self.")
    try:
        found = get(owner)
    except (ImportError, AttributeError):
        return False
    # An instance's attribute shows only in the code of its class's methods.
    methods = (inspect.unwrap(each) for each in vars(found).values() if inspect.isfunction(each)) if attribute else ()
    codes = (each.__code__ for each in methods if inspect.isfunction(each))
    return not attribute or any(attribute in (*code.co_names, *code.co_consts) for code in codes)


def get(path: str) -> Any:
    if path in sys.modules:  # First, since some packages hide a module behind a function of its name.
        return sys.modules[path]
    parent, _, name = path.rpartition(".")
    owner = get(parent)
    return getattr(owner, name) if hasattr(owner, name) or not inspect.ismodule(owner) else import_module(path)


def patch(path: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Each call becomes `around(original, *args, **kwargs)`. Gives the function that undoes this."""
    return replace(path, patching.wrapped(get(path), around))


def replace(path: str, value: Any) -> Callable[[], None]:
    owner, _, name = path.rpartition(".")
    assert name == "_profkit" or any(path in paths for paths in PATHS.values()), f"List {path} in patches.py."
    return patching.replace(get(owner), name, value)


def add_hook(path: str, key: str, hook: Callable[..., Any]) -> None:
    """Add to one of torch's dicts of global hooks, or replace the hook that has this key."""
    get(path)[key] = hook
    patching.undo_on_failure(lambda: get(path).pop(key, None))


def before_any_module(hook: Callable[..., Any]) -> RemovableHandle:
    return _undoable(get("torch.nn.modules.module.register_module_forward_pre_hook")(hook))


def after_any_module(hook: Callable[..., Any], *, always_call: bool = False) -> RemovableHandle:
    return _undoable(get("torch.nn.modules.module.register_module_forward_hook")(hook, always_call=always_call))


def before_any_update(hook: Callable[[Any], object]) -> RemovableHandle:
    """`hook` gets the optimizer, and is hidden from the compiler."""
    register = get("torch.optim.optimizer.register_optimizer_step_pre_hook")
    return _undoable(register(torch._disable_dynamo(lambda optimizer, *_: hook(optimizer))))


def _undoable(handle: RemovableHandle) -> RemovableHandle:
    patching.undo_on_failure(handle.remove)
    return handle


def set_default_call(value: Any) -> None:
    """Set the class's `_compiled_call_impl`, which each module's call reads first. torch's own is None."""
    torch.nn.Module._compiled_call_impl = value


def on_import(module: str, install: Callable[[Any], object]) -> None:
    """Patch a module once it is imported, all or nothing. A failure is reported, and the import succeeds."""
    pending = [install]
    patching.undo_on_failure(pending.clear)
    run = patching.all_or_nothing()(lambda imported: [each(imported) for each in pending])
    register_post_import_hook(faults.guarded(run), module)


if __name__ == "__main__":
    try:
        require(*(each for each in PATHS if each != RANKS or torch.distributed.is_available()))
    except TorchChanged as error:
        sys.stdout.write(str(error))
        sys.exit(1)
