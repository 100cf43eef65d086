"""A mixture's auxiliary loss, without the padding and across the ranks that split a row.

transformers leaves padding out only when given an attention mask, which would rule out the fast attention kernels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from composer_ext.parallel.sequence_split import SequenceSplit


def balance_loss(router_logits: Sequence[Tensor], top_k: int, real: Tensor, split: SequenceSplit) -> Tensor:
    """This rank's part. The mean over the ranks is the loss of the whole rows, which `real` marks.

    The loss is the experts' shares of the tokens times their mean probabilities, as in the Switch Transformer. The
    shares have no gradient, so they are all that the ranks need to exchange.
    """
    own, experts = split.own(real).flatten(), router_logits[0].shape[-1]
    chosen, probabilities = real.new_zeros(experts), torch.zeros(experts, device=real.device)
    for logits in router_logits:
        scores = logits.softmax(-1)
        chosen.scatter_add_(0, scores.topk(top_k).indices.flatten(), own.repeat_interleave(top_k))
        probabilities = probabilities + (scores.float() * own[:, None]).sum(0)
    count = len(router_logits) * real.sum().clamp(min=1)
    return experts * (split.total(chosen) / count * probabilities).sum() * (split.degree / count)
