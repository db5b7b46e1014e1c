"""A profiler trace of the steps that `profile_steps` names."""

from pathlib import Path

import jax


class Profiler:
    def __init__(self, steps: list[int] | None, folder: Path) -> None:
        self._steps, self.folder = range(steps[0], steps[-1] + 1) if steps else range(0), folder
        self._is_tracing = False

    def is_edge(self, step: int) -> bool:
        """Whether a trace starts or ends after `step`. The next step must then wait for it."""
        return (step in self._steps) != (step + 1 in self._steps)

    def before(self, step: int) -> None:
        if step in self._steps and not self._is_tracing:
            jax.profiler.start_trace(self.folder)
            self._is_tracing = True

    def stop(self) -> bool:
        """Writes the trace, if there is one."""
        was_tracing, self._is_tracing = self._is_tracing, False
        if was_tracing:
            try:
                jax.profiler.stop_trace()
            except jax.errors.JaxRuntimeError as error:  # A full disk would read as a lack of memory.
                raise OSError(None, str(error).rpartition("; ")[2], str(self.folder)) from error
        return was_tracing
