"""The commands. Each imports its implementation inside its function, so that `--help` stays fast."""
