"""cuDNN's attention, for a prompt."""

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers import inductor


class Peer(inductor.Peer):
    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return super().causal_attention(q, k, v, scale)
