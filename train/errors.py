"""The two ways in which a command ends early without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message is one or two lines: the cause, then the fix."""

    exit_status = 2


class RunStopped(Exception):
    """A run that ended before its last step: it diverged, could not save, or was told to stop."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status
