"""The CUDA check, which proves that a GPU computes. `check` starts `vector_add` as a child."""
