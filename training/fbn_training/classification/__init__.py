"""What is particular to a network that names whole photos."""
