"""The compiler: graph in, graph out. Nothing here imports the runtime."""
