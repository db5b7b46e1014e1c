"""The two ways in which a command ends early without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message is one or two lines: the cause, then the fix."""

    exit_status = 2
    on_every_host = False  # Whether the other processes of the run raise it too, so that they can leave together.


class RunStopped(Exception):
    """A run that ended before its last step: it diverged, could not save, or was told to stop."""

    def __init__(self, message: str, exit_status: int = 1, on_every_host: bool = True) -> None:
        super().__init__(message)
        self.exit_status, self.on_every_host = exit_status, on_every_host
