"""What `tensoryard check` runs: real pauses, and real programs beside eager PyTorch.

memory.py and executor.py each hold the checks of one part, written as a user would write them.
runner.py runs a part in a child process, so a crash or a hang fails one check and not the command.
Only that child imports torch.
"""
