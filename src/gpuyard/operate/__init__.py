"""Day-to-day operation: what each GPU is doing, why a pod waits, and what is amiss."""
