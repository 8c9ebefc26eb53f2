"""The demo: a back-office service with fictional players, and an agent that reviews them."""
