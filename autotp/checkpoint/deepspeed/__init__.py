"""Read the checkpoints that DeepSpeed wrote, without running code from them.

DeepSpeed has converters of its own, but the people who move away from it need not have it installed.
"""
