"""A variational Gaussian process as the head, on a few learned directions of the embedding."""

import gpytorch
import torch
from torch import Tensor, nn

DIRECTIONS = 8
JITTER = 1e-4


class SparseGP(gpytorch.models.ApproximateGP):
    def __init__(self, points: int) -> None:
        posterior = gpytorch.variational.CholeskyVariationalDistribution(points)
        strategy = gpytorch.variational.VariationalStrategy(
            self, torch.randn(points, DIRECTIONS), posterior, jitter_val=JITTER
        )
        # It already equals the prior. Left to the first batch, gpytorch would add other noise on each worker.
        strategy.variational_params_initialized.fill_(1)
        super().__init__(strategy)
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.kernel.base_kernel.lengthscale = DIRECTIONS**0.5

    def forward(self, points: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(points), self.kernel(points))


class GPHead(nn.Module):
    """Gives (mean, variance with noise) of a standardised score, or (two log-probabilities, latent variance)."""

    def __init__(self, width: int, points: int, binary: bool) -> None:
        super().__init__()
        self.binary = binary
        self.project = nn.Linear(width, DIRECTIONS)
        self.gp = SparseGP(points)
        self.likelihood = (
            gpytorch.likelihoods.BernoulliLikelihood() if binary else gpytorch.likelihoods.GaussianLikelihood()
        )

    def elbo_terms(self, pooled: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's negative expected log-likelihood, and the KL divergence from the prior."""
        points = self.project(pooled).to(self.gp.mean.constant.dtype)
        with torch.autocast(points.device.type, enabled=False):
            misfit = -self.likelihood.expected_log_prob(targets, self.gp(points))
            divergence = self.gp.variational_strategy.kl_divergence()
        # gpytorch's cached factors would go stale at the next update, and cannot be copied with the model.
        self.gp.variational_strategy._clear_cache()
        return misfit, divergence

    def forward(self, pooled: Tensor) -> Tensor:
        points = self.project(pooled).to(self.gp.mean.constant.dtype)
        with torch.autocast(points.device.type, enabled=False):
            mean, variance = self._marginals(points)
        if not self.binary:
            return torch.stack([mean, variance + self.likelihood.noise], dim=1)
        probit = mean / (1 + variance).sqrt()
        return torch.stack([torch.special.log_ndtr(-probit), torch.special.log_ndtr(probit), variance], dim=1)

    def _marginals(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """What `self.gp(points)` gives row by row, in plain operations: torch.export cannot trace gpytorch's."""
        strategy = self.gp.variational_strategy
        scale = self.gp.kernel.outputscale
        inducing = strategy.inducing_points
        posterior = strategy._variational_distribution

        def covariance(others: Tensor) -> Tensor:
            squared = ((inducing[:, None] - others) / self.gp.kernel.base_kernel.lengthscale).square().sum(2)
            return (scale * (-squared / 2).exp()).double()

        prior = covariance(inducing) + JITTER * torch.eye(len(inducing), device=points.device)
        whitened = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(prior).L, covariance(points), upper=False)
        whitened = whitened.to(points.dtype)  # (inducing points, batch)
        spread = (posterior.chol_variational_covar.tril().T @ whitened).square().sum(0)
        mean = self.gp.mean.constant + posterior.variational_mean @ whitened
        return mean, scale + JITTER - whitened.square().sum(0) + spread
