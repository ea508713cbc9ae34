"""One rank of ``autotp run``: take over the libraries, and run the user's program.

It is a process of its own that has imported none of them, as a program may set their variables before it does.
"""
