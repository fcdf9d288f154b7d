"""How far a run's maps have come, as its log tells it."""

from collections.abc import Iterable

from forerun.storage.model import events as ev
from forerun.views.shapes import MapProgress

MAPS_SHOWN = 20


class Maps:
    """Keeps the latest report of each of a run's latest maps. Feed it events in log order."""

    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self._maps: dict[str, MapProgress] = {}
        self._aside = 0  # This many more events were set aside by a repair, after which maps report again.
        self.feed(events)

    def feed(self, events: Iterable[ev.Event]) -> None:
        maps = self._maps
        for event in events:
            if self._aside:
                self._aside -= 1
            elif isinstance(event, ev.SetAside):
                self._aside = event.count
            elif isinstance(event, ev.MapProgress):
                maps[event.position] = {
                    "id": event.position,
                    "name": event.name,
                    "status": event.status,
                    "total": event.total,
                    "done": event.done,
                    "failed": event.failed,
                    "running": event.running,
                }
                if len(maps) > MAPS_SHOWN:
                    ended = (id for id, each in maps.items() if each["status"] != "running")
                    del maps[next(ended, next(iter(maps)))]
            elif isinstance(event, ev.Killed):  # The code had no chance to say that it stopped.
                for each in maps.values():
                    if each["status"] == "running":
                        each["status"], each["running"] = "cancelled", 0

    def latest(self) -> list[MapProgress]:
        """Oldest first."""
        return list(self._maps.values())
