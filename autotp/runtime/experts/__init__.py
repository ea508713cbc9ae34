"""Expert parallelism: tokens travel to the ranks that hold their experts. ``planner/experts.py`` finds the modules."""
