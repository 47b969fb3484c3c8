"""Pure decisions over the model's values."""
