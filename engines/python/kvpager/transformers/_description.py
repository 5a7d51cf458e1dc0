"""Gathers what the library must be told about a model, and opens stores with it."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from .. import _abi
from .._batch import Batch
from .._torch import DTYPES, HOST, device_name
from ..errors import InvalidArgumentError, UnsupportedError
from ..pager import Pager
from ..policy import PolicyTraits
from . import _hooks
from ._probe import Geometry, measure
from ._rope import with_rope
from ._store import Store
from ._support import RopeLimits, check_model, refusal
from ._token_classes import token_classes
from ._weights_id import weights_id


@dataclass(frozen=True)
class Description:
    geometry: Geometry
    rope_limits: RopeLimits
    token_classes: bytes
    weights_id: str | None

    def open(
        self, pager: Pager, policy: str, *, trim_windows: bool = False, owns_pager: bool = False
    ) -> Store:
        device = self.geometry.device
        if device != HOST and pager.device != str(device):
            raise InvalidArgumentError(
                f"the model is on {device}, but the pager is on {device_name(pager.device)}; "
                f'open it with device="{device}"'
            )
        batch = Batch.create(
            pager,
            self.geometry.layers,
            DTYPES[self.geometry.dtype],
            policy=policy,
            flags=_abi.SEQ_TRIM_WINDOWS if trim_windows else 0,
            token_classes=self.token_classes,
            weights_id=self.weights_id,
            owns_pager=owns_pager,
        )
        store = Store(batch, self.geometry, self.rope_limits)
        if batch.is_lossy:
            # Only a sequence shows whether the policy suits the model.
            try:
                with store.use():
                    store.reset(1)
                    store.reset()
            except BaseException:
                batch.close()
                raise
        return store


def describe(model: PreTrainedModel, traits: PolicyTraits, tokenizer: Any) -> Description:
    """Measures as much as policies with these traits need, and hooks the model's class."""
    try:
        check_model(model)
        _hooks.install(model)
        geometry = measure(model)
        if PolicyTraits.PRUNES in traits:
            _hooks.install_pruning(model)
        if PolicyTraits.USES_ROPE in traits:
            geometry = replace(geometry, layers=with_rope(model, geometry))
        name = None
        if PolicyTraits.PROJECTS in traits:
            _check_rope_comes_off(model, geometry)
            name = weights_id(model)
    except UnsupportedError as cause:
        raise refusal(model, cause) from cause.__cause__
    classes = token_classes(model, tokenizer) if PolicyTraits.NEEDS_CLASSES in traits else b""
    return Description(geometry, RopeLimits.of(model), classes, name)


def _check_rope_comes_off(model: PreTrainedModel, geometry: Geometry) -> None:
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "rope_parameters", None) and not any(x.rope for x in geometry.layers):
        raise UnsupportedError(
            "projections act on keys before RoPE, and its RoPE cannot be taken off: it changes "
            "with the length, or does more than turn the keys"
        )
