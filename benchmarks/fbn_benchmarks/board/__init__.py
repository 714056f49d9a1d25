"""One report that checks and times everything on a device. It needs no torch and no network."""
