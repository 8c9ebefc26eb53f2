"""`loopwright serve`: the LangGraph server, with access control and the Inspector."""
