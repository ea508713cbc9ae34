"""Pipeline parallelism. Start at calls.py, and then read stage.py. docs/pipelines.md says how it works."""
