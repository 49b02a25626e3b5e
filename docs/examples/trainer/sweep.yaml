script: classify.py
args: {learning_rate: 0.001, epochs: 9, output_dir: "${trial_folder}"}
objective: {metric: eval_loss, mode: min}
resumable: true
search:
  args.learning_rate: {low: 3e-4, high: 3e-2, log: true}
trials: 8
