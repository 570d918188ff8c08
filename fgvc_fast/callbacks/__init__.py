"""The fastai callbacks: the crops, the losses, the schedule and the safeguards."""
