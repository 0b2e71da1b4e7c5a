"""The question answering example as first written. It fails on two GPUs, where answering_task.py marks the faults."""

import answering_task as task
import torch

task.train(wrap=torch.nn.DataParallel)
