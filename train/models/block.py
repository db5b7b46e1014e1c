from .layers.block import *  # noqa: F403
