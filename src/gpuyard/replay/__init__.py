"""A trace of jobs, replayed on a virtual clock against three ways of cutting GPUs."""
