"""The cost model: the time and memory of a step under a plan, and the choices that are made from them."""
