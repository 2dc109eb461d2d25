"""The moment within torch's backward at which computing ends, and only communication is left."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Variable


def when_computed(loss: Tensor, call: Callable[[], Any]) -> None:
    """DistributedDataParallel waits for its last bucket in a callback like this one, and queues it later."""
    loss.register_hook(lambda _: Variable._execution_engine.queue_callback(call))
