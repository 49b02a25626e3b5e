script: classify.py
args: {learning_rate: 0.003, epochs: 9, output_dir: "${trial_folder}"}
objective: {metric: eval_loss, mode: min}
resumable: true
search:
  args.learning_rate: {low: 1e-3, high: 3e-2, log: true}
trials: 8
