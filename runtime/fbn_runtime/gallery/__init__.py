"""The gallery: the user's classes and shots in one SQLite file."""

from fbn_runtime.gallery.classes import ClassInfo, Gallery, Revision, ShotInfo
from fbn_runtime.gallery.history import Change

__all__ = ["Change", "ClassInfo", "Gallery", "Revision", "ShotInfo"]
