"""Programs that keep generated files current."""
