"""One call, for every loss and miner: read, agree, gather, enqueue, evaluate, add up."""
