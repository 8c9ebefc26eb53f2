"""The types that every other package shares: results, events, errors, tools and model requests."""
