"""The gallery: the user's classes and shots in one SQLite file."""

from fbn_runtime.gallery.classes import ClassInfo, Gallery, Revision, ShotInfo

__all__ = ["ClassInfo", "Gallery", "Revision", "ShotInfo"]
