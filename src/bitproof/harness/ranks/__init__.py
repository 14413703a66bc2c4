"""Runs cases on real ranks.

The leading node's pytest process hosts a TCP store, and its `pool` posts orders there. On every
machine, `node` answers an order by starting torchrun's `agent`. Each rank is a pytest process too:
it collects the same suite, and its `worker` runs the case that the store names. Only JSON crosses
the store, and no result depends on the collectives that are under test.

Ranks on XLA devices are not torchrun's. `xla` starts those.
"""
