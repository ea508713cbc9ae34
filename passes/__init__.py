"""The compiler: sharding rules, and the passes that turn a graph into the graph of one rank.

It imports nothing from the rest of autotp.
"""
