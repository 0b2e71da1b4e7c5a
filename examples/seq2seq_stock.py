"""The sequence-to-sequence example as first written. It fails on two GPUs, where seq2seq_task.py marks the faults."""

import seq2seq_task as task
import torch

model = task.load_model()
if torch.cuda.device_count() > 1:
    model = torch.nn.DataParallel(model)
task.fine_tune(model)
task.show_best()
