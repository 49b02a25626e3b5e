"""A metric's direction is given, or plain from its name. It is never guessed."""

import pytest
from torch.nn import functional as F

from tests.support import InlinePool, sweep_inline, write_space
from tests.trainables.small import Small, series
from trainables import SettingError, fit
from trainables.directions import known_mode, respelled
from trainables.settings import Objective

HIGHER = """mcc mAP mAP50 map_50 mAP50-95 mIoU meanIoU ndcg@10 kappa top1 Top5 acc1 AP50 rougeL rouge2 corr f1_macro
    exact_match hits@1 sensitivity log_likelihood si_sdr mean_return roc_auc auc_roc r2_score acc_top5 acc_epoch
    explained_variance MulticlassAccuracy balanced_accuracy rouge_l spearman_rho dice_coef per_class_accuracy"""
LOWER = """loss rmse top1_error top5_err depth_map_mse brier_score fid_score corr_loss neg_log_likelihood wer kl
    perplexity log_loss recon_loss fit/loss rel_l2 mse_last cross_entropy word_error_rate latency_ms kl_div
    loss_per_token"""
DOUBTFUL = """score anomaly_score unheard_of neg_log_loss neg_mean_squared_error negMSE pass@1 -loss 1-auc 1/mse
    one_minus_auc accuracy_drop loss_reduction acc_std std_acc inverse_rmse entropy distance elbo error_map
    error_free_rate accuracy_per_loss time_to_accuracy steps_until_reward"""


@pytest.mark.parametrize(("mode", "names"), [("max", HIGHER), ("min", LOWER)], ids=["max", "min"])
def test_the_usual_names_get_their_direction(mode, names):
    for form in ("val/{}", "val_{}", "{}", "{}/test"):
        assert [name for name in names.split() if Objective(metric=form.format(name)).mode != mode] == []


def test_a_name_that_leaves_doubt_has_no_direction():
    for form in ("val/{}", "val_{}", "{}"):
        assert [name for name in DOUBTFUL.split() if known_mode(form.format(name))] == []


def test_only_a_slip_of_the_pen_gets_another_spelling():
    assert [respelled(name) for name in ("val/acuracy", "val_score", "neg_loss")] == ["val/accuracy", None, None]


class Named(Small):
    def score(self, predictions, targets):
        return {"neg_log_loss": -F.cross_entropy(predictions, targets)}


def test_fit_refuses_such_a_name_until_its_mode_is_given():
    with pytest.raises(SettingError, match="val/neg_log_loss does not say.*objective.mode=max"):
        fit(Named(), objective={"metric": "val/neg_log_loss"})
    best = fit(Named(), {"epochs": 4, "lr": 0.03}, objective={"metric": "val/neg_log_loss", "mode": "max"})
    assert best.score == max(series(best, "val/neg_log_loss"))


@pytest.mark.parametrize("objective", ["val/pass@1", [{"metric": "val/loss"}, {"metric": "val/pass@1"}]])
def test_a_sweep_refuses_it_as_any_of_its_objectives_before_a_job_runs(tmp_path, objective):
    pool = InlinePool()
    with pytest.raises(SettingError, match="val/pass@1 does not say"):
        sweep_inline(write_space(tmp_path, objective=objective), pool=pool)
    assert not pool.jobs


def test_the_plateau_schedule_does_not_take_a_negated_loss_for_a_loss():
    settings = {"epochs": 4, "lr": 0.01, "schedule": "plateau", "plateau_patience": 0}
    settings["plateau_metric"] = "val/neg_log_loss"
    with pytest.raises(SettingError, match="needs train.plateau_mode"):
        fit(Named(), settings)
    assert series(fit(Named(), settings | {"plateau_mode": "max"}), "train/lr") == [0.01] * 4
