"""Fine-tunes a translation model, scores it by perplexity and BLEU, and reloads the best checkpoint."""

import seq2seq_task as task

import samedevice

task.fine_tune(samedevice.DataParallel(task.load_model()))
task.show_best()
