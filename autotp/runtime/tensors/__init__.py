"""Tensors of whole shape that hold only this rank's part, inside forward."""
