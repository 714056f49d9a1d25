"""Filter-bank layers, networks and their training."""
