"""Python runs this at its start. It installs the simulated card, and then runs the `sitecustomize` that it hides.

profkit takes code in a folder named `*-packages` for a library's, so it never mistakes the card for a user's code.
"""

import os
import sys
from importlib import machinery, util

import simulated_gpu

simulated_gpu.install()
_later = sys.path[[os.path.abspath(each) for each in sys.path].index(os.path.dirname(__file__)) + 1 :]
if _spec := machinery.PathFinder.find_spec("sitecustomize", _later):
    _spec.loader.exec_module(util.module_from_spec(_spec))
