"""The real TensorFlow, in a process of its own, with two cards that are only listed."""

import subprocess
import sys

SCRIPT = """
from types import SimpleNamespace
from unittest import mock
from profiler_kit.runtime.backends.keras_tensorflow import device, setup
from profiler_kit.core.config import Config

tf, calls = setup.tf, mock.Mock()
description = "device: 0, name: Card, pci bus id: 0000:3b:00.0, compute capability: 9.0"
calls.start.return_value = [SimpleNamespace(device_type="GPU", physical_device_desc=description, memory_limit=8)]
tf.config.list_physical_devices = tf.config.get_visible_devices = lambda kind: ["first", "second"]
tf.config.set_visible_devices, tf.config.experimental.set_memory_growth = calls.show, calls.grow
device.device_lib.list_local_devices, setup.workloads.configure = calls.start, calls.start

(gpu,) = setup.describe().environment["gpus"]
print(gpu["name"], *gpu["ids"])
setup.configure(Config(model="toy", framework="tensorflow", device="cuda:1"), None)
print([(name, *args[:1]) if name != "start" else name for name, args, _ in calls.mock_calls])
"""


def test_memory_grows_from_before_tensorflow_starts_and_the_card_is_known_by_its_bus_id():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    order = [("grow", "first"), ("grow", "second"), "start", ("show", ["second"]), ("grow", "second"), "start"]
    assert done.stdout.splitlines() == ["Card 0000:3b:00.0", str(order)], done.stderr
