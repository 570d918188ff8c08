"""Options for predicting."""

from dataclasses import dataclass
from typing import TypedDict

from fgvc_fast.options.fields import check_values, option


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """What a prediction holds beyond the first label."""

    top_k: int = option(1, "add the next likeliest classes as label_2, confidence_2 and so on", least=1)
    embeddings: bool = option(False, "add each photo's feature vector")
    batch_size: int | None = option(None, "photos in a batch; 32 on a GPU and 4 on a CPU by default", least=1)

    def __post_init__(self) -> None:
        check_values(self)


class PredictKeywords(TypedDict, total=False):
    """`PredictOptions` as keywords, for type checkers."""

    top_k: int
    embeddings: bool
    batch_size: int | None
