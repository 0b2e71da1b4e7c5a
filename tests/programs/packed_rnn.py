"""Unsorted packed sequences through each kind of RNN."""

import torch
from common import SECOND, show
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, unpack_sequence

frames, lengths = torch.randn(4, 7, 6).to(SECOND), torch.tensor([3, 7, 2, 5])
for kind in (nn.LSTM, nn.GRU, nn.RNN):
    rnn = kind(6, 5, num_layers=2, bidirectional=True, batch_first=True).to(SECOND)
    rnn.flatten_parameters()
    packed = pack_padded_sequence(frames, lengths, batch_first=True, enforce_sorted=False)
    hidden, sizes = pad_packed_sequence(rnn(packed)[0], batch_first=True)
    hidden[torch.arange(4), sizes - 1].sum().backward()
    show(rnn.weight_ih_l0.grad, sizes.numpy())
show(*unpack_sequence(pack_sequence(list(frames))))
