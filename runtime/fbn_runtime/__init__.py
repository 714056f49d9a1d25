"""The device runtime: enrol classes from a few photos, and recognise them. Never imports torch."""

from fbn_runtime.enrolment import Enrolment
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.recognizer import Prediction, Recognizer

__all__ = ["Enrolment", "FbnError", "ImageError", "Prediction", "Recognizer"]
