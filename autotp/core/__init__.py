"""What all parts share: errors, options, the mesh, layouts, and how ranks meet and agree.

It may import passes.
"""
