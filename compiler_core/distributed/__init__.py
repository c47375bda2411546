"""Runs replicas and pipeline stages in processes of their own, on torch.distributed.

The caller is rank 0. It sends the other ranks one request at a time (`rpc`, `calls`), and each
`rank` calls `step.update` on its own micro-batches, with its `peers`.
"""
