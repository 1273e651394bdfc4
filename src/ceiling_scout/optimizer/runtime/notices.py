"""A plan never silently stops helping: each reason for running the plain way is said once."""

import warnings


class Notices:
    def __init__(self, *, is_quiet: bool = False) -> None:
        self.reasons: list[str] = []
        self.is_quiet = is_quiet  # in a search, whose plan lists them as notes

    def step_aside(self, what: str, reason: str) -> None:
        self.say(f"{what} without the plan's speed-up, since {reason}.")

    def say(self, message: str) -> None:
        if message not in self.reasons:
            self.reasons.append(message)
            if not self.is_quiet:
                warnings.warn(f"Ceiling Scout: {message}", stacklevel=1)
