"""The node's loop: discover, check the driver, validate and offer."""
