"""Encode a user's table as a design matrix, with one encoder for every estimator."""

from outlast.data.encoding.encoder import Encoder, fit_encoder
from outlast.data.encoding.frame import Frame

__all__ = ["Encoder", "Frame", "fit_encoder"]
