"""Label Studio's JSON export."""

import pandas as pd

from fgvc_fast.data.readers.annotations import Annotation, one_label_each


def read_label_studio(tasks: list[dict]) -> pd.DataFrame:
    """A row a task, labelled by its choices, or else by the labels of its regions. Predictions are not labels."""
    photos = []
    for task in tasks:
        given = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        results = [result for annotation in given for result in annotation["result"] if "value" in result]
        choices = [label for result in results for label in result["value"].get("choices", ())]
        choices += [path[-1] for result in results for path in result["value"].get("taxonomy", ())]
        regions = [r["value"][r["type"]] for r in results if r["type"].endswith("labels")]
        labels = choices or [label for region in regions for label in region]
        path = task["data"].get("image") or list(task["data"].values())[0]
        photos.append(({"path": str(path)}, [Annotation(str(label)) for label in labels]))
    return one_label_each("a Label Studio export", photos)
