"""A seeded simulation of the whole system under faults. docs/internals/testing.md runs it.

Two customers order jobs, make calls and read streams, with failover between two workers, while
`batch run` pays by job and by channel in turn. Two keepers race for automations: timed,
conditional, and run by logs, both proved and signed.

Seeds alternate between the defaults, two endpoints with three relayer keys, and two node processes
on PostgreSQL and S3. Odd seeds wait for one confirmation, and even ones for five. A dozen faults
strike each run, three at a time:

- RPC errors, delays, lost replies, narrow ranges, lagging nodes, and state ahead of headers
- Cut connections, before or after a request takes effect, and in the middle of a call
- Reorgs of up to 9 blocks, a wiped mempool, a stolen nonce, an empty wallet, a fee spike and a halt
- Killed, stopped, frozen and absent processes, full disks, cut database sessions and bucket errors

Within 400 s of the last fault, all of this must hold (`checks.py`):

- Every acknowledged job ended once, and each that could be served gave the right result and cost.
  Only a stopped or crashing worker may hand one back. Nothing was paid twice, and nothing rejected
  is on chain.
- Every answer to a routed request is right. Each worker serves a call again, and one fails over.
- Every automation ran once for each time that it was due, and for each log that it should run on.
- Indexes equal a fresh sync, and outboxes, journals and the mempool are empty.
- No server exited by itself unless its disk was full.
- No log has a secret, an input or a traceback.

And the books must balance (`books.py`):

- Every wallet, provider, keeper and contract, and the treasury, holds its due to the unit.
- Every channel closed, and paid exactly what its worker had charged. No worker was blocked.
- Each answered call was charged once, at its price, and each that failed was free.
- Each payer's `usage` is what left its wallet, to the unit. So is the sum of its results' costs and
  its jobs without one, but for what no result can carry: the price of a call that was cut short,
  a deposit's gas fee after a top-up, a kill or a close, and a unit of a repeated call's fee.

What a payer was told may differ from the chain only if a reorg past the confirmations removed that
very event, and replaced it in one of the ways that docs/reference/node.md lists under "Reorgs".

A failing seed keeps its folder, with each part's log and `faults.log`, and prints the command to
replay it. A seed does not fix keys or scheduling, so a race may take several replays.

A routed request may fail while faults last, and the choice of its provider is not checked. Nor does
the soak cover power cuts, reorgs of finalized blocks, PostgreSQL restarts, dishonest endpoints,
nodes or providers, the gateway, stock x402 clients, sessions without the tunnel, a channel's exit
without its worker, model servers with their trials and cards, changes of price, outside values,
native currency, load, or chain clients other than anvil.
"""
