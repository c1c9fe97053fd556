import torch

model, reference = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
optimizer = torch.optim.Adam(model.parameters())
data = torch.randn(3, 4, 8)
torch.save(reference.state_dict(), "reference.pt")


def step(batch):
    model(batch).sum().backward()
    optimizer.step()
