from .running import run_from_environment

run_from_environment()
