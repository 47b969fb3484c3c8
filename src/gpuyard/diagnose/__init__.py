"""The read-only answers behind `status`, `top`, `why`, `doctor` and the preview of `apply`."""
