"""The path of a tool call. It is the same for every kind of tool and every caller, and its order is the guarantee.

authorization.py   artifacts, guardrails, restrictions, the schema, the policy, approval
execution.py       the ledger, middleware, the call itself, redaction and guardrails
reporting.py       the size limit, loop detection, the observation
pipeline.py        the calls of one reply, taken together
"""
