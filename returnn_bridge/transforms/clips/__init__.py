"""Filters, frame selections and transforms for video clips and their captions."""

from returnn_bridge.transforms.clips.captions import ChooseCaption, TokenizeCaption
from returnn_bridge.transforms.clips.filters import AspectRatio, MaxDuration, MinFrames
from returnn_bridge.transforms.clips.spatial import CropClip, CropResize, NormalizeClip
from returnn_bridge.transforms.clips.temporal import (
    FirstFrames,
    ResampleFrames,
    TemporalRandomCrop,
    UniformTemporalSubsample,
)

__all__ = [
    "AspectRatio",
    "ChooseCaption",
    "CropClip",
    "CropResize",
    "FirstFrames",
    "MaxDuration",
    "MinFrames",
    "NormalizeClip",
    "ResampleFrames",
    "TemporalRandomCrop",
    "TokenizeCaption",
    "UniformTemporalSubsample",
]
