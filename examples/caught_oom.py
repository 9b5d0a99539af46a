"""Memory stays taken after an out-of-memory error is caught.

A kept error keeps its traceback, whose frames keep the activations of the failed forward pass.
The fix is to keep no error, which `recover_from_oom` sees to.
"""

import common
import torch

import leakguard


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(32, 1024), torch.nn.Linear(1024, 1)

    def forward(self, inputs, oversized):
        hidden = self.first(inputs).relu()
        if oversized:
            torch.empty(2**46, device=inputs.device)  # 256 TiB: the allocator really fails
        return self.second(hidden)


def train(device, fixed):
    net, skipped = Net().to(device), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def learn(step):
        optimizer.zero_grad()
        net(torch.randn(64, 32, device=device), oversized=step % 10 == 0).square().mean().backward()
        optimizer.step()

    with leakguard.watch() as guard:
        for step in range(300):
            if fixed:
                with leakguard.recover_from_oom() as attempt:
                    learn(step)
                if attempt.failed:
                    skipped.append(step)
            else:
                try:
                    learn(step)
                except RuntimeError as error:
                    skipped.append(error)
            guard.step()
    print(f"Skipped {len(skipped)} batches.")
    return guard.findings


if __name__ == "__main__":
    common.run(train, __doc__)
