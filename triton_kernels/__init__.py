"""GPU kernels. Importing this package does not import Triton."""
