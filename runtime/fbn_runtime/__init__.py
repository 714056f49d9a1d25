"""The device runtime: enrol classes from a few photos, and recognise them. Never imports torch."""

from fbn_runtime.data.crops import Boxed
from fbn_runtime.data.names import NOT_THIS
from fbn_runtime.errors import FbnError, ImageError
from fbn_runtime.gallery.enrolment import Enrolment
from fbn_runtime.head.detections import Detection, Prediction
from fbn_runtime.recognizer import Recognizer

__all__ = ["NOT_THIS", "Boxed", "Detection", "Enrolment", "FbnError", "ImageError", "Prediction", "Recognizer"]
