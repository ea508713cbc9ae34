"""Attention in float32, on (batch, heads, tokens, width). Backward uses what forward saved, as fused kernels do."""

import dataclasses

import torch


def new_seed(dropout):
    return int(torch.randint(2**62, ())) if dropout else 0


def causal_bias(queries, keys, from_the_end=False):
    """The diagonal starts at the first query and key, or ends at the last."""
    return torch.full((queries, keys), -torch.inf).triu(1 + (keys - queries) * from_the_end)


@dataclasses.dataclass
class Attention:
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    biases: list  # each may be None
    scale: float | None
    dropout: float
    seed: int

    def forward(self):
        """The output, and each row's log-sum-exp. A row that sees no key gives zeros."""
        scores = self._scores()
        statistics = scores.logsumexp(-1).nan_to_num(nan=torch.nan, neginf=0).contiguous()
        weights = (scores - statistics[..., None]).exp() * self._kept()
        return weights @ self._for_each_head(self.value), statistics

    def backward(self, grad, output, statistics):
        """The gradients of query, key, value and bias."""
        grad, kept = grad.float(), self._kept()
        weights = (self._scores() - statistics[..., None]).exp()
        of_weights = grad @ self._for_each_head(self.value).mT * kept
        of_scores = weights * (of_weights - (grad * output.float()).sum(-1, keepdim=True))
        of_query = of_scores @ self._for_each_head(self.key) * self._scale()
        of_key = of_scores.mT @ self.query.float() * self._scale()
        of_value = (weights * kept).mT @ grad
        return of_query, _sum_groups(of_key, self.key), _sum_groups(of_value, self.value), of_scores

    def _scale(self):
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _for_each_head(self, tensor):
        return tensor.float().repeat_interleave(self.query.shape[1] // tensor.shape[1], 1)

    def _scores(self):
        scores = self.query.float() @ self._for_each_head(self.key).mT * self._scale()
        return sum((bias.float() for bias in self.biases if bias is not None), scores)

    def _kept(self):
        if not self.dropout:
            return 1
        draws = torch.rand(*self.query.shape[:3], self.key.shape[2], generator=torch.Generator().manual_seed(self.seed))
        return (draws >= self.dropout) / (1 - self.dropout)


def _sum_groups(grad, like):
    return grad.unflatten(1, (like.shape[1], -1)).sum(2)
