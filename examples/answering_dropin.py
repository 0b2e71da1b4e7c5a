"""Trains an extractive question answerer, and evaluates it every second step on a set of odd size."""

import answering_task as task

import samedevice

task.train(wrap=samedevice.DataParallel)
