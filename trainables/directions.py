"""Whether a metric should rise or fall, where its name leaves no doubt.

A name is read as English is: its last word says what is measured, as in `depth_map_mse`. Only words that say where or
how it was averaged may follow, as in `f1_macro`. Any other name has no direction, and the user must give one.
"""

import math
import re
from difflib import get_close_matches
from typing import Literal

Mode = Literal["min", "max"]


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


HIGHER = _set("""
    acc accuracy macc bacc top topk auc auroc auprc rocauc prauc aucpr aupr aucroc f1 f2 fscore fbeta fmeasure
    precision recall sensitivity specificity tpr tnr ppv npv mcc matthews kappa qwk ap map iou miou dice mdice jaccard
    ndcg dcg mrr hits hitrate hit_rate exact_match bleu sacrebleu rouge rougel rougelsum meteor chrf cider bertscore
    r2 rsquared explained_variance corr corrcoef correlation pearson pearsonr spearman spearmanr kendall kendalltau
    cindex concordance silhouette nmi psnr ssim msssim snr sisnr sdr sisdr pesq stoi likelihood loglikelihood loglik
    reward return success_rate win_rate sharpe rouge_l pearson_r spearman_rho kendall_tau dice_coef dice_coefficient
""")
LOWER = _set("""
    loss logloss error errors err error_rate mse rmse mae mape smape mase msle rmsle nrmse nmse wape l1 l2 nll ce bce
    xent cross_entropy crossentropy perplexity ppl bpc bpb bpd wer cer eer fpr fnr fid lpips brier ece crps pinball kl
    kld divergence hausdorff chamfer wasserstein mmd deviance regret seconds latency joules bytes parameters nonzeros
    kl_div misclassification_rate miss_rate
""")
SHARES = _set("""
    acc accuracy macc bacc top topk auc auroc auprc rocauc prauc aucpr aupr aucroc f1 f2 fscore fbeta fmeasure
    precision recall sensitivity specificity tpr tnr ppv npv ap map iou miou dice mdice jaccard ndcg mrr hitrate
    hit_rate exact_match bleu rouge rougel rougelsum rouge_l cindex nmi success_rate win_rate dice_coef dice_coefficient
""")
"""The measures that lie between 0 and 1, unless they are given in percent."""
AT_MOST_ONE = _set("""
    r2 rsquared explained_variance mcc matthews kappa qwk corr corrcoef correlation pearson pearsonr pearson_r spearman
    spearmanr spearman_rho kendall kendalltau kendall_tau silhouette ssim msssim
""")
QUALIFIERS = _set("""
    train training val valid validation dev eval test epoch step last best final total all overall mean avg average
    macro micro weighted balanced score metric value at k top topk ema roc pr ms
""")
"""Words that may follow the measure, and change nothing about its direction."""
REVERSING = _set("""
    neg negative negated minus inv inverse inverted reciprocal complement anti not non no per over vs delta diff
    difference change drop gain gap improvement reduction decrease increase lost saved pruned removed std stddev var
    variance spread to until
""")
"""Words that turn a measure round, or into something else, as in `neg_log_loss` and `time_to_accuracy`."""


def known_mode(metric: str) -> Mode | None:
    """Return the direction that the metric's name implies, or None if it leaves any doubt."""
    if re.search(r"(^|[\s/(_])(-|1\s*[-/])", metric):  # arithmetic, as in `-loss` and `1-auc`
        return None
    # Capitals part words in `meanIoU` and `negMSE`, and do not in `mAP`.
    as_written = _words(metric)
    by_capitals = _words(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-zA-Z])", "_", metric))
    return _mode_of(as_written) or _mode_of(by_capitals)


def known_range(metric: str) -> tuple[float, float]:
    """Return the least and the most that the metric's name allows. An end that it leaves in doubt is infinite."""
    if known_mode(metric) == "max":
        words = _words(metric)
        while words and words[-1] in QUALIFIERS - SHARES:
            words.pop()
        endings = {"_".join(words[-length:]) for length in (1, 2)}
        if endings & SHARES:
            return 0.0, 1.0
        if endings & AT_MOST_ONE:
            return -math.inf, 1.0
    return -math.inf, math.inf


def respelled(metric: str) -> str | None:
    """Return the name with a known measure for its last word, if that looks like a slip of the pen."""
    last = re.split(r"[\W_]", metric)[-1]
    close = get_close_matches(last.lower(), HIGHER | LOWER, n=1, cutoff=0.85)
    if not close or last.lower() in HIGHER | LOWER | QUALIFIERS:
        return None
    return metric.removesuffix(last) + close[0]


def _words(name: str) -> list[str]:
    """Split a name into words, without the numbers of `mAP50` and `hits@10`."""
    name = re.sub(r"neg(ative)?[\W_]?log[\W_]?likelihood", "nll", name.lower())
    name = re.sub(r"per[\W_](class|token|pixel|sample)(?![a-z])", "mean", name)
    words = [word if word in HIGHER | LOWER else word.rstrip("0123456789") for word in re.split(r"[\W_]+", name)]
    return [word for word in words if word]


def _mode_of(words: list[str]) -> Mode | None:
    """Find the measure at the end of these words, and return its direction."""
    measure = list(words)
    while measure and measure[-1] in QUALIFIERS:
        measure.pop()
    if not measure:
        return "max" if {"top", "topk"} & set(words) else None
    last_two = "_".join(measure[-2:])
    length = 2 if last_two in HIGHER | LOWER else 1
    ending = "_".join(measure[-length:])
    before = set(measure[:-length])
    if before & REVERSING:
        return None
    if ending in LOWER:
        return "min"
    if ending in HIGHER and not before & LOWER:
        return "max"
    return None
