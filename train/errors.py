"""The two ways in which a command ends early without a traceback."""


class UserError(Exception):
    """A mistake that the user can mend. The message is one or two lines: the cause, then the fix."""

    exit_status = 2
    on_every_host = False  # Whether the other processes of the run raise it too, so that they can leave together.


class RunStopped(Exception):
    """A run that ended before its last step: it diverged, its storage failed, or it was told to stop."""

    def __init__(self, message: str, exit_status: int = 1, on_every_host: bool = True) -> None:
        super().__init__(message)
        self.exit_status, self.on_every_host = exit_status, on_every_host


def as_user_error(error: Exception) -> UserError | None:
    """The user can also mend a file system's error, a lack of memory and a backend's refusal. The rest are bugs."""
    if isinstance(error, UserError):
        return error
    if isinstance(error, OSError) and error.strerror:
        return UserError(f"{f'{error.filename!s:.300}: ' if error.filename else ''}{error.strerror}.")
    if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
        detail = str(error).partition("\n")[0].removeprefix("RESOURCE_EXHAUSTED: ")[:200].rstrip(".")
        return UserError(
            f"Out of memory{f' ({detail})' if detail else ''}.\n"
            "Use a smaller model, batch or sequence. `fp8jax plan` shows what a config needs."
        )
    if isinstance(error, ValueError) and "backend cannot take this call" in str(error):
        return UserError(str(error).splitlines()[0].replace("backend='auto'", "precision.backend=auto"))
    return None
