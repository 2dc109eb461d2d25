"""What the sandbox adds to a step that does nothing but read small images: a trial's step over the script's own."""

import math
import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from bench_common import print_machine, ratio
from PIL import Image

import profiler_kit

SCRIPT = """
import sys, time
if sys.argv[1] == "OpenCV":
    from cv2 import imread as read
else:
    from PIL import Image
    read = lambda path: Image.open(path).convert("RGB")
open("train.log", "w").close()
def step():
    for index in range(100):
        read(f"data/{sys.argv[2]}-{index}.jpg")
for index in range(40):
    started = time.perf_counter() if index == 10 else started if index else 0
    step()
print((time.perf_counter() - started) / 30 * 1000)
"""


def main() -> None:
    print_machine()
    # Whether glibc hands large blocks back is luck for each process, and would blur both sides.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("train.py").write_text(SCRIPT)
        Path("data").mkdir()
        for size in (32, 256):
            for index in range(100):
                pixels = np.random.default_rng(index).integers(0, 256, (size, size, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(f"data/{size}-{index}.jpg")
            for reader in ("Pillow", "OpenCV")[: 1 + bool(find_spec("cv2"))]:
                arguments, logs = [reader, str(size)], []
                for _ in range(5):
                    bare_ms = float(subprocess.check_output([sys.executable, "train.py", *arguments]))
                    options = {"step_fn": "step", "steps": 20, "mlflow": False, "trace": False}
                    (result,) = profiler_kit.run(script="train.py", arguments=arguments, **options).results
                    logs.append(math.log(result.step_ms.mean / bare_ms))
                print(f"{reader}, {size} pixels, {10 * bare_ms:.0f} microseconds an image: {ratio(logs)}", flush=True)


if __name__ == "__main__":
    main()
