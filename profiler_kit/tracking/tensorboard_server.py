"""TensorBoard without TensorFlow, which it would load wherever that is installed: ten seconds and 500 MB."""

import sys

if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # type: ignore[assignment]
    from tensorboard.main import run_main

    run_main()
