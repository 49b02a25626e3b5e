# One cut, then fine-tuning.
schedule: oneshot
after: finetune
