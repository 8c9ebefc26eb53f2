"""General-purpose code: JSON, JSON Schema, YAML, HTTP and concurrency."""
