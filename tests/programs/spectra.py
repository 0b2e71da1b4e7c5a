"""FFTs, complex numbers and linear algebra."""

import torch
from common import SECOND, show

wave = torch.randn(64).to(SECOND)
window = torch.hann_window(16, device=SECOND)
spectrum = torch.stft(wave, 16, window=window, return_complex=True)
matrix = wave.view(8, 8) @ wave.view(8, 8).T + torch.eye(8, device=SECOND)
show(torch.istft(spectrum, 16, window=window), torch.linalg.solve(matrix, wave[:8]), torch.linalg.eigvalsh(matrix))
show(torch.fft.irfft(torch.fft.rfft(wave) * torch.fft.rfftfreq(64, device=SECOND)), torch.quantile(wave, 0.3))
