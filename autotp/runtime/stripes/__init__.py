"""Context parallelism between regions and in uncompiled code. The pass itself is in ``passes/context/``."""
