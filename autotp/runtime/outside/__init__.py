"""What happens when a script touches a parameter, a gradient or optimizer state itself.

Such a tensor is a ``Shard``, which sees each torch call on it. autotp's own code gets the plain shard. Under
``autotp.whole`` the call runs on a ``WholeTensor``. Anywhere else it runs on the shard, and warns if that is wrong.
"""
