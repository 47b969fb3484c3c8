"""Proves that a GPU computes: `check` is the parent's side and `vector_add` the child's."""
