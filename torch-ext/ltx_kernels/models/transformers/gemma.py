"""The norm of Gemma, Gemma 2 and Gemma 3."""

from ...fused import NormSpec, norm
from ...patching.patch import Family, Patch

RMS_NORM = Patch(norm, "norm and 1 + weight in one pass", "weight", ("x",), spec=NormSpec(unit_offset=True))

FAMILY = Family(
    "Gemma",
    own={
        f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}RMSNorm": RMS_NORM
        for name in ("Gemma", "Gemma2", "Gemma3")
    },
)
