"""The cluster's loops, which run in whichever replica holds the Lease."""
