"""The web application's only source of the current time. Tests substitute their own."""

from datetime import UTC, date, datetime


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def today(self) -> date:
        """Return the date in the host's time zone, which should be the clinic's."""
        return self.now().astimezone().date()
