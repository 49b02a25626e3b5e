"""Whether a metric should rise or fall: from its name, and from how it moves with the loss."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

HIGHER = "acc accuracy auc auroc auprc f1 r2 precision recall iou dice spearman pearson bleu psnr ssim reward"
"""Words that make a metric one to maximise, unless it is a loss or an error."""
ALSO_HIGHER = """ap map mar miou mdice macc bacc aucs rocauc prauc aucpr aupr aucroc mcc matthews kappa qwk ndcg dcg mrr
    hit hits hitrate hr top topk rouge rougel rougelsum sacrebleu meteor chrf cider bertscore em exact match
    sensitivity specificity tpr tnr ppv npv jaccard fscore fbeta fmeasure f2 corr correlation spearmanr pearsonr kendall
    kendalltau pcc srcc plcc ccc concordance cindex rsquared r2score explained silhouette ari nmi ami purity pq pck oks
    snr sisnr sdr sisdr pesq stoi msssim similarity likelihood loglikelihood loglik elbo return returns success win
    winrate sharpe gini"""
"""Words that do so unless one of `LOWER` stands beside them, as in `depth_map_mse`."""
LOWER = """loss error err errors mse rmse mae mape smape mase msle rmsle nrmse nmse wape l1 l2 nll ce bce xent entropy
    logloss neg negative perplexity ppl bpc bpb bpd wer cer eer ter fpr fnr fid kid lpips brier ece crps pinball kl kld
    divergence distance dist hausdorff chamfer wasserstein mmd deviance residual regret penalty cost gap miss seconds
    time latency joules bytes parameters nonzeros memory"""


def known_mode(metric: str) -> Literal["min", "max"] | None:
    """The direction that the name implies, as `max` for `val/mAP50`, `val/top1` and `val/rougeL`."""
    if _words(metric) & set(HIGHER.split()):
        return "min" if _words(metric) & {"loss", "error", "err"} else "max"
    name = metric.partition("/")[2] or metric  # a set may have any name
    words = _words(name) | _words(re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name))
    words |= {word.rstrip("0123456789") for word in words}
    if words & set(LOWER.split()):
        return "min"
    return "max" if words & set(f"{HIGHER} {ALSO_HIGHER}".split()) else None


def usual_mode(metric: str) -> Literal["min", "max"]:
    """A bare `score` rises, as in scikit-learn. Any other unknown name is taken for a loss."""
    return known_mode(metric) or ("max" if metric.rpartition("/")[2].lower() == "score" else "min")


def _words(name: str) -> set[str]:
    return set(re.split(r"[\W_]+", name.lower()))


def worsens_as_loss_falls(history: Sequence[Mapping[str, float]], metric: str, mode: str) -> bool:
    """Whether the loss has clearly fallen over these validations, while the metric mostly moved against `mode`."""
    loss = f"{metric.partition('/')[0]}/loss"
    sign = 1 if mode == "min" else -1
    pairs = [(one[loss], sign * one[metric]) for one in history if {loss, metric} <= one.keys()]
    if len(pairs) < 2:
        return False
    (first_loss, first_cost), (last_loss, last_cost) = pairs[0], pairs[-1]
    if not (last_loss < first_loss - 0.01 * abs(first_loss) and last_cost > first_cost):
        return False
    moves = [(a[0] - b[0]) * (a[1] - b[1]) for a in pairs for b in pairs]
    return sum(move < 0 for move in moves) >= 3 * sum(move > 0 for move in moves)
