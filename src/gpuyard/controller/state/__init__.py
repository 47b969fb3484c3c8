"""The cluster state that the controllers share: informers, indexes and nominations."""
