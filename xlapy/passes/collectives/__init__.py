"""The passes for programs that talk to other ranks or to the host, in the order that they run.

| `shard_map`      | a whole-array program becomes that of one rank                        |
| `ordering`       | side effects are chained, so that no pass drops, merges or swaps them |
| `spellings`      | each collective gets one operand, and groups that list ranks          |
| `reduce_scatter` | an all-reduce of which each rank keeps its own part                   |
| `legalize`       | what MPI and NCCL lack is made of what they have                      |
| `combiner`       | small collectives become one                                          |
| `pipelining`     | a permute in a loop becomes a send and a receive                      |
| `asynchronous`   | collectives get one order, and each a start and a done                |
"""
