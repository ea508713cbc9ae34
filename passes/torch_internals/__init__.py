"""Every use of a private part of torch, a file for each topic. Each is checked when autotp is imported.

To add one, import it at the top of its file. If it is an attribute of an object, name it in a ``require`` there.
"""

from .versions import private_parts_of, temporarily

with private_parts_of("torch"):
    from .autograd import *
    from .distributed import *
    from .dynamo import *
    from .graphs import *
    from .inductor import *
    from .modules import *
    from .ops import *
    from .optimizers import *
    from .schedules import *
    from .tensors import *
