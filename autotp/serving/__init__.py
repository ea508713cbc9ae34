"""Let any rank read a whole tensor by itself, while the others do something else.

Each rank has a thread that answers for its shards (``desk``). A request names a tensor, or says how to compute it from
named ones (``recipes``), and carries the asker's count of changes to them (``history``). So an answer is never stale: a
rank that is behind answers when it has caught up, and one that is ahead refuses. ``changes`` keeps ranks from getting
ahead where it can, and ``reads`` has both ends of each request.
"""
