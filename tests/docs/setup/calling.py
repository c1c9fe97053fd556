import torch


class Encoder(torch.nn.Module):
    def forward(self, ids, attention_mask=None):
        return ids * 2 if attention_mask is None else ids * attention_mask


model, x = Encoder(), torch.ones(2, 3)
ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 3, dtype=torch.int64)
