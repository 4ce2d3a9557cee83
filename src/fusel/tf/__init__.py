"""The TensorFlow front end: load a model, compile what can be compiled, and run the rest."""

from fusel.tf.loading.models import load
from fusel.tf.session import Session

__all__ = ["Session", "load"]
