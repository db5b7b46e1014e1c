"""What reads or rewrites a jaxpr: `explain`, `autocast`, `accumulate` and the remat policies."""
