"""The device runtime. Never imports torch."""
