"""Pure decisions for one node: its desired config, its devices, and which of them a pod gets."""
