from .layers.vocabulary import *  # noqa: F403
