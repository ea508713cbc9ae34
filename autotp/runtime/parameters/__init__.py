"""What happens when a script touches a parameter, a gradient or optimizer state itself.

Each is a ``WholeTensor``: it has the whole shape, holds this rank's shard, and gives one device's results. autotp's own
code takes the shard out by name, with ``own_shard`` for a parameter.
"""
