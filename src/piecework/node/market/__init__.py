"""Compute jobs, providers, models and prices, as the API serves them."""
