"""Sparse embeddings, COO and CSR tensors."""

import torch
from common import SECOND, show
from torch import nn

embedding = nn.Embedding(10, 6, sparse=True).to(SECOND)
optimizer = torch.optim.SparseAdam(embedding.parameters())
for _ in range(2):
    optimizer.zero_grad()
    embedding(torch.tensor([1, 4, 4], device=SECOND)).square().sum().backward()
    optimizer.step()
edges = torch.sparse_coo_tensor([[0, 1, 2], [3, 4, 9]], [1.0, 2.0, 3.0], (3, 10)).to(SECOND)
made = torch.sparse_coo_tensor(edges.coalesce().indices(), torch.ones(3, device=SECOND), (3, 10))
torch.save(made, "edges.pt")
assert torch.load("edges.pt").device == embedding.weight.grad.device == SECOND
show(torch.sparse.mm(edges + made, embedding.weight), edges.to_sparse_csr() @ embedding.weight, made.cpu().to_dense())
