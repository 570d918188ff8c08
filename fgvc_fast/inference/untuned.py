"""A model's features as they were before any gradient step, which is what can judge its training labels."""

from dataclasses import replace

from fgvc_fast.features.extractor import Extractor, Steps
from fgvc_fast.inference.format import describe, rebuild
from fgvc_fast.inference.model import Model
from fgvc_fast.inference.pretrained import cached_weights, load_pretrained
from fgvc_fast.nn.three_branch import ThreeBranch


def untuned_extractor(model: Model) -> Extractor | None:
    """The extractor of the run's frozen stage, whose results are likely stored; None if its weights are not at hand.

    A tuned backbone has learned the wrong labels too, so its features agree with them.
    """
    own, extractor = model.predictor.network, model.fitting_extractor
    if not model.saved.tuned:
        return extractor
    if not (file := cached_weights(own.backbone)):
        return None
    network = rebuild(describe(own, model.recipe, model.classes))
    load_pretrained(network.backbone, file)
    network.backbone_loaded()
    crops = False  # unless the localiser needs no training
    if isinstance(network, ThreeBranch) and isinstance(own, ThreeBranch):
        crops = model.predictor.crops
        network.closed_form_parts().load_state_dict(own.closed_form_parts().state_dict(), strict=False)
        if network.fuse and own.fuse:
            network.fuse.select.bias.data.copy_(own.fuse.select.bias)
    network.eval().place(model.device)
    return replace(extractor, steps=Steps(network, crops))
