"""Methods on tiny inputs, built without a run."""

import torch

from refimpl import catalog
from refimpl.method import Batch
from refimpl.method.encoders import ImageEncoderSpec, StandardizerSpec
from refimpl.taxonomy import Taxonomy

GRADIENT_METHODS = [
    *["erm", "coral", "mldg", "arm", "selfreg", "cad", "transfer", "fond", "fond+"],
    *["source-only", "dann", "cdann", "adda", "mdd", "grda", "tsda", "tsda-released"],
]
CLASS_COUNTS = torch.tensor([[4, 4, 0], [0, 4, 4], [0, 8, 0]])


def build_small_method(name, **settings):
    """Return a method and a batch for it: features for adaptation, and images for generalization."""
    method_type = catalog.METHODS[name].method
    config = method_type.Config(**{"width": 8, "amp": False, "lr": 1e-2} | settings)
    generator = torch.Generator().manual_seed(0)
    if name in catalog.ADAPTATION:
        spec = method_type.spec_type(CLASS_COUNTS, Taxonomy.from_newick("((a,b),(c,(d,e)));").distances())
        encoder_spec = StandardizerSpec(torch.zeros(4), torch.ones(4))
        x = torch.rand(5, 8, 4, generator=generator)
    else:
        spec = method_type.spec_type(CLASS_COUNTS)
        encoder_spec = ImageEncoderSpec("small-cnn", 8, amp=False)
        x = torch.rand(3, 8, 3, 8, 8, generator=generator)
    y = torch.stack([torch.repeat_interleave(counts) for counts in CLASS_COUNTS])
    torch.manual_seed(0)
    method = method_type(*encoder_spec.build_encoder(), spec, config)
    return method, Batch(x, y, torch.arange(len(x))[:, None].expand(-1, 8))
