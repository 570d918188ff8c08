"""The saved-model format and everything that runs one. Nothing here imports fastai."""
