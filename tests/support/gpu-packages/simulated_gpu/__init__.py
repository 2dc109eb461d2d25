"""A simulated NVIDIA card, for tests. docs/contributing.md says what it can and cannot show."""

from importlib import import_module

from wrapt import register_post_import_hook

NAME, UUID, BUS = "Simulated GPU", "51b0a7ed-0000-0000-0000-000000000000", 0x17
MEMORY_BYTES = 4 << 30
CONTEXT_BYTES = 200 << 20
CYCLES_PER_S = 2e9
COPY_BYTES_PER_S = 2e8
"""Far below a real bus, so that a copy's time hides what the CPU needs to make it."""


def install():
    register_post_import_hook(lambda _: import_module(".cuda", __name__).install(), "torch")
    register_post_import_hook(lambda pynvml: import_module(".nvml", __name__).install(pynvml), "pynvml")
