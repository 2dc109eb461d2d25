"""What a prediction for CUDA keeps for backward, against torch's own forward pass on fake CUDA tensors."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import toys
from support.hooked import in_new_process
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from profiler_kit.runtime.backends.pytorch import cuda_autocast, cuda_kernels

pytestmark = pytest.mark.slow


def in_float32(x):
    with torch.autocast("cuda", enabled=False):
        return x.float() @ x.float().mT


def cross_entropy(x):
    return F.cross_entropy(x.flatten(1), torch.zeros(len(x), dtype=torch.long))


LAYERS = {
    "group norm": lambda: [nn.GroupNorm(2, 4), nn.SiLU()],
    "upsampling": lambda: [nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.SiLU()],
    "written attention": lambda: [toys.Calls(lambda x: (x @ x.mT).softmax(-1) @ x)],
    "a shared weight": lambda: [nn.Linear(16, 16)] * 3,
    "losses": lambda: [toys.Calls(lambda x: cross_entropy(x) + x.norm() + x.pow(2).sum())],
    "autocast turned off": lambda: [toys.Calls(in_float32)],
}


def saved_bytes(function, *inputs):
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (saved.add(x.untyped_storage()), x)[1], lambda x: x):
        output = function(*inputs)
    return sum(each.nbytes() for each in saved), output


def under_autocast(device):
    found = {}
    for name, layers in LAYERS.items():
        with FakeTensorMode(), torch.device(device):
            model = nn.Sequential(nn.Linear(16, 16), *layers())
            torch.set_autocast_dtype(device, torch.bfloat16)
            torch.set_autocast_enabled(device, True)  # torch.autocast would look for a card.
            found[name], output = saved_bytes(model, torch.empty(2, 4, 32, 16))
            torch.set_autocast_enabled(device, False)
            if device == "cpu":
                output.sum().backward()
    return found


def with_each_devices_rules():
    on_cpu, on_cuda = under_autocast("cpu"), under_autocast("cuda")
    cuda_autocast.install()
    return on_cpu, on_cuda, under_autocast("cpu")


def test_autocast_keeps_what_it_keeps_on_cuda():
    on_cpu, on_cuda, predicted = in_new_process(with_each_devices_rules)
    assert predicted == on_cuda
    assert on_cuda["written attention"] > 1.5 * on_cpu["written attention"]


LENGTH = 512
ATTENTION = {
    "plain": ({}, "flash"),
    "dropout": ({"dropout_p": 0.1}, "flash"),
    "float32": ({"dtype": torch.float32}, "efficient"),
    "a learned bias": ({"bias": True}, "efficient"),
    "narrower values": ({"value_width": 8}, "efficient"),
    "no axis for heads": ({"shape": (16, LENGTH, 16)}, "math"),
    "float64": ({"dtype": torch.float64}, "math"),
    "a bias and an odd width": ({"shape": (4, 4, LENGTH, 12), "value_width": 12, "bias": True}, "math"),
    "only math allowed": ({"only": SDPBackend.MATH}, "math"),
}


def keeps_scores(shape=(4, 4, LENGTH, 16), dtype=torch.bfloat16, value_width=16, bias=False, only=None, dropout_p=0.0):
    query, key = (torch.ones(shape, dtype=dtype, requires_grad=True) for _ in range(2))
    value = torch.ones(*shape[:-1], value_width, dtype=dtype)
    mask = torch.ones(LENGTH, LENGTH, dtype=dtype, requires_grad=True) if bias else None
    with sdpa_kernel(only) if only is not None else nullcontext():
        size, output = saved_bytes(F.scaled_dot_product_attention, query, key, value, mask, dropout_p)
        kernel = cuda_kernels.attention_kernel(query, key, value, mask, False)
    output.sum().backward()
    return kernel, size > 16 * LENGTH**2 * 2


def predicted_attention():
    cuda_kernels.install()
    with FakeTensorMode():
        return {name: keeps_scores(**options) for name, (options, _) in ATTENTION.items()}


def test_attention_keeps_its_scores_only_where_cuda_has_no_fused_kernel():
    assert in_new_process(predicted_attention) == {
        name: (kernel, kernel == "math") for name, (_, kernel) in ATTENTION.items()
    }


@pytest.mark.gpu
@pytest.mark.parametrize("name", ATTENTION)
def test_a_real_card_keeps_the_scores_where_that_is_predicted(name):
    with torch.device("cuda"):
        kernel, kept = keeps_scores(**ATTENTION[name][0])
    assert kept == (kernel == "math")
