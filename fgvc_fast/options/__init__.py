"""Options outside the recipe. Each field is both a keyword argument and a command-line flag."""

from fgvc_fast.options.data import DataKeywords, DataOptions
from fgvc_fast.options.fields import about, check_values, flag, option, sort_options, takes, value_type
from fgvc_fast.options.predict import PathOptions, PredictKeywords, PredictOptions
from fgvc_fast.options.run import ComputeKeywords, ComputeOptions, RunKeywords, RunOptions, StartKeywords, StartOptions

__all__ = [
    "ComputeKeywords",
    "ComputeOptions",
    "DataKeywords",
    "DataOptions",
    "PathOptions",
    "PredictKeywords",
    "PredictOptions",
    "RunKeywords",
    "RunOptions",
    "StartKeywords",
    "StartOptions",
    "about",
    "check_values",
    "flag",
    "option",
    "sort_options",
    "takes",
    "value_type",
]
