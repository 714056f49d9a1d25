"""`fbn-bench latency`: our speed beside that of what a user would write instead."""
