"""Along which dimensions each op can run on pieces. ``finding.py`` is the way in."""
