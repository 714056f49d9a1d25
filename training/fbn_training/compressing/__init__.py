"""What every tuning session shares: its shots, its steps, and carrying the base statistics."""
