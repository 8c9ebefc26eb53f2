# The lock beside this file has format 1. Do not regenerate it.
instructions: Go.
connections:
  api: {openapi: api.yaml, base_url: "http://127.0.0.1:9"}
tools: [api.*]
