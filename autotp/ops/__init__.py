"""Other libraries' kernels and quantized layers, and users' own, as ops that have rules."""
