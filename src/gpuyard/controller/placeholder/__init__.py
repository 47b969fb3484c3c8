"""Placeholder pods, which hold free devices while an agent withdraws them."""
