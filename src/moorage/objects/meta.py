"""What all Kubernetes objects have in common.

The types in this package hold only the fields that Moorage reads; decoding skips the rest, which
is most of an object. They are immutable, and so must be the lists and maps inside them.
"""

from datetime import datetime
from typing import Annotated, ClassVar

import msgspec

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Time = datetime


class Part(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True, gc=False):
    """A part of an object. Attributes are the JSON fields in snake_case."""


class OwnerReference(Part, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class ObjectMeta(Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: Time | None = None
    deletion_timestamp: Time | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()


class Object(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """A whole object. A subclass says where the API server keeps objects of its kind."""

    API_VERSION: ClassVar[str]
    OTHER_VERSIONS: ClassVar[tuple[str, ...]] = ()
    """In order of preference, for servers that lack API_VERSION. The same fields must do.

    A kind that must know which one was read declares the field `api_version`.
    """
    KIND: ClassVar[str]
    PLURAL: ClassVar[str]
    NAMESPACED: ClassVar[bool] = True

    metadata: ObjectMeta = ObjectMeta()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def labels(self) -> dict[str, str]:
        return self.metadata.labels

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.annotations

    @property
    def key(self) -> str:
        """`namespace/name`, or the name alone for an object outside namespaces."""
        meta = self.metadata
        return f"{meta.namespace}/{meta.name}" if meta.namespace else meta.name

    @property
    def created(self) -> float:
        """The creation time in Unix seconds, or 0 if there is none."""
        time = self.metadata.creation_timestamp
        return time.timestamp() if time else 0.0

    @property
    def controller(self) -> OwnerReference | None:
        for owner in self.metadata.owner_references:
            if owner.controller:
                return owner
        return None
