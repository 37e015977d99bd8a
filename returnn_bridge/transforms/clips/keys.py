"""The keys of a clip's sample, and its greatest length."""

MAX_FRAMES = 10_000_000

VIDEO = "video"
CAPTION = "caption"
PATH = "path"
#: 0 for an image.
FPS = "fps"
DURATION = "duration"
NUM_FRAMES = "num_frames"
HEIGHT = "height"
WIDTH = "width"
FRAME_INDEX = "frame_index"
