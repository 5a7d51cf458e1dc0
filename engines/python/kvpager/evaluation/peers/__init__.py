"""Other libraries' caches, measured on the same passages as the policies."""

from collections.abc import Iterable, Iterator, Sequence

from ...errors import InvalidArgumentError
from ..engine import Engine
from ..outcome import Tally
from ..replay import Recording
from ..specs import PRESS_PEER, Spec, at_ratios
from .presses import Presses, check_press
from .quantized import check_quantized, measure_quantized

_QUANTIZED_PEER = "quantized"


class Peers:
    def __init__(
        self, specs: Iterable[str], ratios: Sequence[float], model: str, press_python: str | None
    ) -> None:
        self.names: list[str] = []
        for spec in map(Spec.parse, specs):
            if spec.name == _QUANTIZED_PEER:
                check_quantized(spec)
                self.names.append(str(spec))
            elif spec.name == PRESS_PEER:
                for sized in at_ratios(spec, ratios):
                    check_press(sized)
                    self.names.append(str(sized))
            else:
                raise InvalidArgumentError(
                    f"unknown peer {spec.name!r}; the choices are: {PRESS_PEER}, {_QUANTIZED_PEER}"
                )
        self._presses = Presses(model, press_python)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def measure(
        self, engine: Engine, recording: Recording, tallies: list[Tally]
    ) -> Iterator[Tally]:
        """Fills the tallies of one passage in, and yields each when it is complete."""
        pressed = []
        for tally in tallies:
            if Spec.parse(tally.name).name == PRESS_PEER:
                pressed.append(tally)
            else:
                measure_quantized(engine, recording, tally)
                yield tally
        if pressed:
            yield from self._presses.measure(engine, recording, pressed)

    def close(self) -> None:
        self._presses.close()
