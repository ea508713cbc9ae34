"""Python imports this at start-up, because the simulated GPU's environment puts this folder on its path."""

import importlib.util
import sys
from pathlib import Path

# By its location, since the folder around the package would hide other packages.
spec = importlib.util.spec_from_file_location("simulated_gpu", Path(__file__).parents[1] / "__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
importlib.import_module("simulated_gpu.installing").install()
