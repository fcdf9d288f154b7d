"""The holder's state machine: it feeds VMs, runs their steps and sends their writes to the log."""
