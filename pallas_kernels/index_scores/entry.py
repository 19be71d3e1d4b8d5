"""The checked way in. It gives each token's score of each key."""

from jax import Array

from pallas_kernels.common.entry import Entry
from pallas_kernels.index_scores.operands import ScoreOperands

index_scores = Entry[ScoreOperands, Array](__package__, "index_scores")
