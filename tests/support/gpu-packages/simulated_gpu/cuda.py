"""Put the card behind `torch.cuda` and `torch.accelerator`, in place of the calls that reach the driver."""

import os
from types import SimpleNamespace

import torch
from wrapt import register_post_import_hook

from simulated_gpu import BUS, CONTEXT_BYTES, MEMORY_BYTES, NAME, UUID, graphs, kernels, ledger, streams, tensors
from simulated_gpu.allocator import allocator

PROPERTIES = SimpleNamespace(
    name=NAME, uuid=UUID, total_memory=MEMORY_BYTES, major=8, minor=0, multi_processor_count=108,
    pci_domain_id=0, pci_bus_id=BUS, pci_device_id=0, gcnArchName=NAME,
)  # fmt: skip

_started_in = None
"""The process that started the driver. Its forks cannot use the card."""


def _visible():
    return int(os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0] in ("0", f"GPU-{UUID}"))


def _count():
    global _started_in
    _started_in = _started_in or os.getpid()
    return _visible()


def _create_context():
    if not _count():
        raise RuntimeError("No CUDA GPUs are available")
    if not ledger.hold(CONTEXT_BYTES):
        raise RuntimeError("CUDA error: out of memory")
    torch.cuda.default_generators = (torch.Generator(),)


def _select(index):
    if index > 0:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return 0


def _memory_info(device=None):
    torch.cuda._lazy_init()
    return MEMORY_BYTES - sum(ledger.shares().values()), MEMORY_BYTES


def _leave_parents_card():
    torch.cuda._initialized = False


def _also_on_the_cpu(setter):
    """Values are computed on the CPU, so by its autocast's rules."""

    @tensors.not_compiled
    def both(*args):
        setter(*args)
        if args[0] == "cuda":
            setter("cpu", *args[1:])

    return both


def install():
    cuda = torch.cuda
    replacements = {
        torch._C: {
            "_cuda_getDeviceCount": _count,
            "_cuda_init": _create_context,
            "_cuda_getDevice": lambda: 0,
            "_cuda_setDevice": _select,
            "_cuda_synchronize": streams.synchronize,
            "_cuda_sleep": kernels.sleep,
            "_cuda_memoryStats": allocator.stats,
            "_cuda_resetPeakMemoryStats": allocator.reset_peaks,
            "_cuda_emptyCache": allocator.empty_cache,
            "_cuda_setMemoryFraction": lambda share, _: setattr(allocator, "limit_bytes", share * MEMORY_BYTES),
            "_cuda_hasPrimaryContext": lambda index: cuda.is_initialized(),
            "_cuda_clearCublasWorkspaces": lambda: None,
            "_host_emptyCache": lambda: None,
            "_accelerator_getDeviceIndex": lambda: 0,
            "_accelerator_setDeviceIndex": _select,
            "_accelerator_exchangeDevice": _select,
            "_accelerator_maybeExchangeDevice": _select,
            "_accelerator_getStream": streams.current,
            "_accelerator_setStream": streams.set_current,
            "_accelerator_synchronizeDevice": streams.synchronize,
        },
        cuda: {
            "_is_in_bad_fork": lambda: _started_in not in (None, os.getpid()),
            "_device_count_nvml": _visible,
            "_get_device_properties": lambda index: PROPERTIES,
            "_exchange_device": lambda index: _select(index),  # Dynamo tells the two apart by their identity.
            "_maybe_exchange_device": lambda index: _select(index),
            "memory_snapshot": allocator.snapshot,
            "mem_get_info": _memory_info,
            "Event": streams.Event,
            "Stream": streams.Stream,
            "current_stream": streams.current,
            "default_stream": lambda device=None: streams.DEFAULT,
            "set_stream": streams.set_current,
            "CUDAGraph": graphs.CUDAGraph,
        },
        cuda.graphs: {"_cuda_isCurrentStreamCapturing": lambda: streams.current().is_capturing()},
        torch: {
            "set_autocast_enabled": _also_on_the_cpu(torch.set_autocast_enabled),
            "set_autocast_dtype": _also_on_the_cpu(torch.set_autocast_dtype),
            "_use_cudnn_rnn_flatten_weight": lambda: False,
        },
        torch._TorchCompileInductorWrapper: {"__call__": graphs.compile_graph},
    }
    for owner, functions in replacements.items():
        for name, function in functions.items():
            setattr(owner, name, function)
    os.register_at_fork(after_in_child=_leave_parents_card)
    register_post_import_hook(graphs.hide_from_dynamo, "torch._dynamo.convert_frame")
    kernels.install()
    tensors.install()
