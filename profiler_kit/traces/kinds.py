"""Kinds of work. They match operators across traces whose names differ, as with another library or layout."""

import re

import numpy as np

from profiler_kit.core.explanations import COMMUNICATION as COMMUNICATION
from profiler_kit.traces import tree
from profiler_kit.traces.calls import Calls, plain_name
from profiler_kit.traces.columns import Role
from profiler_kit.traces.phases import UPDATE, Phases

LAYOUT = "layout copies"
CASTS = "dtype casts"
OPTIMIZER = "optimizer"
TRANSFERS = "transfers"

_COLLECTIVE = (
    r"[nr]ccl|msccl|gloo|c10d|record_param_comms|(?<!sm)all[_-]?(reduce|gather|to[_-]?all|2all)|reduce[_-]?scatter"
    r"|cross_device_reduce|collective-(permute|broadcast)|^p(sum|permute)$|(nv|roc)shmem|deep_?ep(?![a-z])|pplx"
    r"|(inter|intra)node(_ll)?::|moe_?(comm|a2a)"
)
_KERNEL_LAYOUT = r"nchwToNhwc|nhwcToNchw|batched_transpose|convertTensor|transpose_\w*n?chw"
# FBGEMM's GPU library is for embedding tables, whatever its name says.
_EMBEDDING = (
    r"(?<!rotary_)embedding|index_select|gather|^fbgemm::(?!.*(gemm|linear))|fbgemm_gpu|PooledEmbs|LookupFunction"
)

# The first that matches.
_OPERATORS = {
    COMMUNICATION: _COLLECTIVE,
    "compiled kernels": r"^compiled|^triton_|^Torch-Compiled|TorchDynamo|^AOTDispatch|fusion"
    r"|_fused_(?!adam|sgd|dropout)",
    "attention": r"attention|attn",
    "embedding": _EMBEDDING,
    "convolution": r"conv(?!er[st])",
    "normalization": r"(batch|layer|group|instance|rms)_?norm",
    "matmul": r"(::|^)(_scaled_|add|b|badd|addb)?m[mv](_|$|backward)|matmul|(?<![a-z])linear|(?<!fb)gemm|einsum|::dot$",
    "recurrent": r"lstm|(?<![a-z])gru|rnn",
    "pooling": r"pool(?!ed)",
    "softmax and loss": r"softmax|loss|cross_?entropy",
    LAYOUT: r"::(contiguous|to_mkldnn|_?to_dense)$|mkldnn_reorder|^Transpose$",
    CASTS: r"^Cast$",
    "copies": r"copy|clone|::_?cat$|::stack$|concat|pad|^(Tile|Slice|BroadcastTo)$",
    "reduction": r"(::|^)(sum|mean|a?max|a?min|var|std|prod|cumsum|argmax|topk|sort|any|all)(backward\d*)?$"
    r"|norm(?!al)|reduce",
    "views and allocation": r"::(empty|resize|_?(unsafe_)?view|_?reshape|as_strided|t$|transpose|permute|select|slice"
    r"|expand|(un)?squeeze|flatten|detach|narrow|to$|alias|split|unbind)|^autograd::|::AccumulateGrad|backward\d+$",
    "elementwise": r"^aten::|^(add|biasadd|sub|mul|neg|(real)?div|relu|r?sqrt|square|sigmoid|tanh|exp|select)",
}
_KERNELS = {
    COMMUNICATION: _COLLECTIVE,
    "copy": rf"{_KERNEL_LAYOUT}|direct_copy|copy_kernel|CatArrayBatchedCopy|^copy(-start|-done)?$",
    "attention": r"flash|fmha|attention|attn|sdpa",
    "embedding": r"(?<!rotary_)embedding|indexSelect|fbgemm_gpu::|_embs_",
    "normalization": r"(batch|layer|group|rms)_?norm|bn_(fw|bw)|RowwiseMoments",
    "convolution": r"conv(?!er[st])|[dw]grad|fprop|winograd|scudnn|igemm_|implicit_gemm|im2col|col2im|miopenSp3"
    r"|bwd_(weight|data)",
    "matmul": r"(?<!fb)gemm|gemv|matmul|(?<![a-z])bmm_|cublas|cutlass|nvjet|^Cijk_|^triton_tem",
    "reduction": r"reduce|softmax|pool|^triton_(red|per)|scan|sort",
    "elementwise": r"elementwise|^triton_poi|multi_tensor_apply|EigenMetaKernel|fill|TensorOp|dropout|rotary",
}
KINDS = (*_OPERATORS, OPTIMIZER, TRANSFERS, "other")

_COMPILED = {
    id(table): [(kind, re.compile(pattern, re.IGNORECASE)) for kind, pattern in table.items()]
    for table in (_OPERATORS, _KERNELS)
}


def _first(table: dict[str, str], name: str) -> str:
    return next((kind for kind, pattern in _COMPILED[id(table)] if pattern.search(name, 0, 300)), "other")


def kernel_kind(name: str) -> str:
    if name.startswith("triton_"):  # The rest of its name lists the operators around which it was fused.
        name = name[: len("triton_poi")]
    return _first(_KERNELS, name)


def _is_collective(name: str) -> bool:
    # A Triton kernel's name lists the operators around which it was fused.
    return not name.startswith("triton_") and bool(_COMPILED[id(_KERNELS)][0][1].search(name, 0, 300))


def kinds_of(calls: Calls, phases: Phases) -> np.ndarray:
    """An index into KINDS for each operator, and for device work that of the operator behind it."""
    trace, code = calls.trace, KINDS.index
    by_name = np.full(len(trace.names), code("other"), np.int8)
    for name in np.flatnonzero(np.bincount(trace.name[calls.is_operator])):
        by_name[name] = code(_first(_OPERATORS, plain_name(trace.names[name])))
    kind = by_name[trace.name]

    # A copy is named for its purpose, which shows in the operator that asked for it.
    reshaping = trace.named(lambda name: name in ("aten::reshape", "aten::flatten"))
    kind[trace.named("aten::clone".__eq__) & (tree.pick(reshaping, calls.parent, 0) > 0)] = code(LAYOUT)
    for_layout = tree.nearest(calls.parent, calls.is_operator & (kind == code(LAYOUT))) >= 0
    # `to` changes dtypes and layouts alike, and only the recorded types tell which.
    for_layout |= (trace.recast == 0) & (tree.pick(trace.named("aten::_to_copy".__eq__), calls.parent, 0) > 0)
    kind[(kind == code("copies")) & for_layout] = code(LAYOUT)
    kind[trace.recast == 1] = code(CASTS)
    kind[(phases.of_row == UPDATE) & (kind != code(COMMUNICATION))] = code(OPTIMIZER)

    work = np.flatnonzero(trace.is_work)
    kind[work] = tree.pick(kind, calls.owner[work], code("other"))
    # Where no operator says what the work is, as in a replayed graph or a custom node, its own name does.
    unknown = work[np.isin(kind[work], [code("other"), code("views and allocation")])]
    for name in np.unique(trace.name[unknown]):
        own = kernel_kind(trace.names[name])
        by_name[name] = code("copies" if own == "copy" else own)
    kind[unknown] = np.where(trace.role[unknown] == Role.KERNEL, by_name[trace.name[unknown]], code("copies"))
    kind[(trace.role == Role.KERNEL) & trace.named(_is_collective)] = code(COMMUNICATION)
    for kind_, role, pattern in (
        (LAYOUT, Role.KERNEL, _KERNEL_LAYOUT),
        (TRANSFERS, Role.COPY, "HtoD|DtoH|H2D|D2H"),
    ):
        kind[(trace.role == role) & trace.named(re.compile(pattern).search)] = code(kind_)
    return kind
