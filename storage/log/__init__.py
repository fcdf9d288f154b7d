"""The log's state machine: a batch of messages in, one transaction, a batch of messages out."""
