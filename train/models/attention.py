from .layers.attention import *  # noqa: F403
